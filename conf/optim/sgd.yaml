defaults:
  - adamw
  - _self_

_target_: torch.optim.SGD
momentum: 0.9
lr_scale: 100.0  # its steps are not scaled up as Adam's are
