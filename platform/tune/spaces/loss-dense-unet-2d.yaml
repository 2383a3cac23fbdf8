# Paper 3 compares cross-entropy + Tversky with other mixed losses. These rivals are our choice.
loss:
  grid:
    - { cross_entropy: 1, tversky: 1 }
    - { cross_entropy: 1, dice: 1 }
    - { cross_entropy: 1, generalised_dice: 1 }
    - { focal: 1, tversky: 1 }
