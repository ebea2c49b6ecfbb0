# In this folder: trialyard run sweep.yaml --trials 20 --workers 2
command: python train.py optim.lr={lr} model.penalty={penalty} seed={seed} "hydra.run.dir='{dir}'"
monitor: val_acc
direction: maximize
parameters:
  lr: {low: 1e-4, high: 1, log: true}
  penalty: [l1, l2, elasticnet]
epochs: 30
resume: true
