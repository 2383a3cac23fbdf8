# 64³ cubes, for a laptop. The values were chosen on validation folds: docs/benchmarks.md says how.
data: { scaling: robust }
split: { validation: 0.1 }
view: { name: omt, copies: 5, rotation_degrees: 45 }
omt: { size: 64, gammas: [1.75, 1.25, 2.0, 2.5], predict_gamma: 2.0 }
network: { name: resunet, widths: [8, 16, 48, 96, 128] }
loss_options: &per_case
  dice: { per_case: 1 } # so that a small or faint tumour counts as much as a large one
net0:
  gammas: [1.0, 0.5]
  regions: all
  loss_options: *per_case
  <<: &schedule
    optimiser: muon
    learning_rate: 0.012
    weight_decay: 0.08
    frozen_norm: 0.3
  epochs: 120
  max_minutes: 7
train:
  <<: *schedule
  epochs: 300
  max_minutes: 16
  warm_start: true
augment: { intensity: 0.25, bias_field: 0.1, noise: 0.2 }
predict: { checkpoints: 3, orientations: 4, min_et_mm3: 200 }
