# Paper 4's table 1: generalised Dice + cross-entropy against each alone.
loss:
  grid:
    - { generalised_dice: 1, cross_entropy: 1 }
    - { generalised_dice: 1 }
    - { cross_entropy: 1 }
