# 128³ cubes, for full resolution. It carries over what worked in the cpu preset; no GPU run has tuned it.
data: { scaling: robust }
split: { validation: 0.1 }
view: { name: omt, copies: 8, rotation_degrees: 45 }
omt: { size: 128, gammas: [1.75, 1.25, 2.0, 2.5], predict_gamma: 2.0 }
network: { name: resunet, widths: [16, 32, 64, 128, 192, 256] }
loss_options: &per_case
  dice: { per_case: 1 }
net0:
  gammas: [1.0, 0.5]
  regions: all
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
  warm_start: true
augment: { intensity: 0.25, bias_field: 0.1, noise: 0.2 }
predict: { checkpoints: 3, orientations: 5, min_et_mm3: 200 }
