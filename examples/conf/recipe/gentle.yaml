# @package _global_
# A recipe of your own, for noisy transcripts:
#   nemo-like train --config-dir examples/conf recipe=gentle model.pretrained=... data.train=... out=run
defaults:
  - override /scheduler: cosine

model:
  label_smoothing: 0.1
  dropout: 0.05
callbacks:
  stop:
    _target_: lightning.pytorch.callbacks.EarlyStopping
    monitor: val_loss
    patience: 2
