# Paper 1: a two-phase residual U-Net on OMT cubes. docs/papers.md says which values are the paper's.
data: { modalities: [flair, t1, t1ce, t2], scaling: zscore }
split: { validation: 0.2 }
view: { name: omt, phases: 2 }
omt:
  size: 128
  solver: homotopy
  partitions: 11
  refine: true
  gammas: [1.0, 1.5, 1.75, 2.0]
  predict_gamma: 1.75
  dilation: 5
  blur: 5
network: { name: resunet, widths: [16, 32, 64, 128], outputs: separate }
loss: { dice: 1, cross_entropy: 1 }
net0:
  gammas: [1.0]
  regions: wt
  loss: { dice: 1, cross_entropy: 1 }
  epochs: 300
  batch: 8
  optimiser: adam
  learning_rate: 1.0e-4
  weight_decay: 1.0e-4
  schedule: step
train:
  epochs: 300
  samples_per_case: 4 # one for each γ
  batch: 8
  optimiser: adam
  learning_rate: 1.0e-4
  weight_decay: 1.0e-4
  schedule: step
  validations: 30
  keep_best: 3
augment: { orientations: all, intensity: 0 }
predict: { checkpoints: 3, orientations: 5, agreement: 0.8 }
