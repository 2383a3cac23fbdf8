# Paper 3: the 2D DenseUNet on axial slices. docs/papers.md says which values are the paper's.
data: { modalities: [flair, t1, t1ce, t2], scaling: zscore }
view: { name: slices, phases: 1, window: 160, foreground: 1.0 }
network: { name: dense-2d, outputs: regions }
loss: { cross_entropy: 1, tversky: 1 }
loss_options:
  tversky: { alpha: 0.3, beta: 0.7 }
train:
  epochs: 55
  samples_per_case: 64
  batch: 32
  optimiser: adam
  learning_rate: 3.0e-4
  weight_decay: 1.0e-4
  schedule: constant
  keep_best: 1
augment: { orientations: none, intensity: 0 }
predict: { checkpoints: 1, orientations: 1 }
