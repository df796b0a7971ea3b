lr: 0.001
hidden: 64
seed: 0
epochs: 20
