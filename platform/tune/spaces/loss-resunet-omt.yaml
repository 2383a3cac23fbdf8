# Paper 1 adds Dice and cross-entropy with equal weights. This varies their ratio.
loss:
  grid:
    - { dice: 1, cross_entropy: 1 }
    - { dice: 1, cross_entropy: 0.5 }
    - { dice: 0.5, cross_entropy: 1 }
    - { dice: 1, cross_entropy: 0.25 }
    - { dice: 0.25, cross_entropy: 1 }
