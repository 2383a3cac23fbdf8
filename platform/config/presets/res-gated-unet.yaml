# Paper 2: Res-Gated-3DUNet on patches. docs/papers.md says which values are the paper's.
data: { modalities: [flair, t1ce, t2], scaling: minmax }
view: { name: patches, phases: 1, window: 96, foreground: 0.5, overlap: 0.5 }
network: { name: res-gated, outputs: classes }
loss: { focal: 1, dice: 0.1 }
loss_options:
  focal: { gamma: 2 }
train:
  epochs: 200
  samples_per_case: 2
  batch: 2
  optimiser: adam
  learning_rate: 1.0e-3
  weight_decay: 0
  schedule: constant
  keep_best: 1
augment: { orientations: none, intensity: 0 }
predict: { checkpoints: 1, orientations: 1 }
