# How strongly phase II magnifies the tumour. First paper 1's mixture, then each γ alone.
omt:
  grid:
    - { gammas: [1.0, 1.5, 1.75, 2.0], predict_gamma: 1.75 }
    - { gammas: [1.0], predict_gamma: 1.0 }
    - { gammas: [1.5], predict_gamma: 1.5 }
    - { gammas: [1.75], predict_gamma: 1.75 }
    - { gammas: [2.0], predict_gamma: 2.0 }
