# It keeps a row and a column for each matrix, where AdamW keeps two copies of it.
defaults:
  - adamw
  - _self_

_target_: torch.optim.Adafactor
lr_scale: 20.0  # its rate is a share of each weight's size
