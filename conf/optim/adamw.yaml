# AdamW, with betas of 0.9 and 0.98 and an epsilon of 1e-6.
_target_: torch.optim.AdamW
