# 48³ cubes, for a laptop. docs/method.md gives the reason for each choice.
data: { scaling: levelled }
split: { validation: 0.1 }
view: { name: omt, copies: 4, rotation_degrees: 45, false_alarms: 0.3 }
omt: { size: 48, gammas: [2.0, 1.5, 2.25, 2.75], predict_gamma: 2.25 }
network: { name: resunet, widths: [8, 24, 48, 96, 128], mirrored: true }
loss_options: &per_case
  dice: { per_case: 1 } # so that a small or faint tumour counts as much as a large one
net0:
  gammas: [1.0, 0.5]
  regions: all
  threshold: 0.3
  loss_options: *per_case
  <<: &schedule
    optimiser: muon
    learning_rate: 0.012
    weight_decay: 0.08
    frozen_norm: 0.3
  epochs: 80
  max_minutes: 3
train:
  <<: *schedule
  epochs: 280
  max_minutes: 9.5
  validations: 10
  second_lesions: 0.2
  warm_start: true
augment: { intensity: 0.2, bias_field: 0.1, noise: 0.2, contrast: 0.2, thick_slices: 0.15, missing: 0.3 }
predict: { checkpoints: 3, orientations: 4, fit: true }
