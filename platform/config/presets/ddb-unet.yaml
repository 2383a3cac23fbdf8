# Paper 4: DDB-UNet on patches. It gives no input size or schedule: docs/papers.md lists our choices.
data: { modalities: [flair, t1, t1ce, t2], scaling: zscore }
view: { name: patches, phases: 1, window: 96, foreground: 0.5, overlap: 0.5 }
network: { name: ddb, outputs: classes }
loss: { generalised_dice: 1, cross_entropy: 1 }
train:
  epochs: 200
  samples_per_case: 2
  batch: 2
  optimiser: adam
  learning_rate: 1.0e-3
  weight_decay: 0
  schedule: cosine
  keep_best: 1
augment: { orientations: flips, intensity: 0 }
predict: { checkpoints: 1, orientations: 1 }
