# Adafactor, which keeps a row and a column for each matrix where AdamW keeps two copies of it.
# Its rate is a share of each weight's size, so the default is 20 times AdamW's. That factor is not tuned.
_target_: torch.optim.Adafactor
lr_scale: 20.0
