data: { scaling: robust }
split: { validation: 0.1 }
view: { name: omt, copies: 3, rotation_degrees: 45 }
omt: { size: 64 }
network: { name: resunet, widths: [8, 16, 32, 64, 96] }
net0: { regions: all, gammas: [1.0, 0.5], epochs: 60, learning_rate: 6.0e-3 }
train: { epochs: 80, learning_rate: 6.0e-3, warm_start: true }
augment: { intensity: 0.15, bias_field: 0.1, noise: 0.2 }
predict: { checkpoints: 3, orientations: 5, min_et_mm3: 200 }
