# Paper 2's table 5: its combined loss against each of the two terms alone.
loss:
  grid:
    - { focal: 1, dice: 0.1 }
    - { dice: 1 }
    - { focal: 1 }
