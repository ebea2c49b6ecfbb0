epochs: 30
seed: 0
optim:
  lr: 0.01
model:
  penalty: l2
