# In this folder: trialyard run sweep.yaml --trials 20 --workers 2
command: python train.py --lr {lr} --width {width} --seed {seed} --out {dir}
monitor: val_acc
direction: maximize
parameters:
  lr: {low: 1e-4, high: 1e-1, log: true}
  width: [32, 64, 128]
epochs: 20
resume: --resume {dir}/last.pt
weights: best.pt
