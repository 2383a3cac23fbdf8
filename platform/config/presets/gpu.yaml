# 128³ cubes, for full resolution. It carries over what works in the cpu preset, and has not been tuned at 1 mm.
data: { scaling: levelled }
split: { validation: 0.1 }
view: { name: omt, copies: 8, rotation_degrees: 45, false_alarms: 0.3 }
omt: { size: 128, gammas: [2.0, 1.5, 2.25, 2.75], predict_gamma: 2.25 }
network: { name: resunet, widths: [16, 32, 64, 128, 192, 256], mirrored: true }
loss_options: &per_case
  dice: { per_case: 1 }
net0:
  gammas: [1.0, 0.5]
  regions: all
  threshold: 0.3
  loss_options: *per_case
  <<: &schedule
    optimiser: muon
    learning_rate: 0.004
    weight_decay: 0.05
    frozen_norm: 0.3
  epochs: 100
train:
  <<: *schedule
  epochs: 300
  second_lesions: 0.2
  warm_start: true
augment: { intensity: 0.2, bias_field: 0.1, noise: 0.2, contrast: 0.2, thick_slices: 0.15, missing: 0.3 }
predict: { checkpoints: 3, orientations: 5, fit: true }
