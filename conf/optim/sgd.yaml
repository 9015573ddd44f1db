# SGD with momentum.
# Its steps are not scaled up as Adam's are, so the default rate is 100 times AdamW's. That factor is not tuned.
_target_: torch.optim.SGD
momentum: 0.9
lr_scale: 100.0
