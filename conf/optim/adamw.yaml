_target_: torch.optim.AdamW  # or any torch optimiser, whose arguments are further keys, such as betas
lr: null  # the peak rate
lr_scale: 1.0  # multiplies the rate that a null lr gives
# With no trainer.max_epochs or max_steps: the steps to aim for, within this many passes over the data.
target_steps: null
max_passes: null
warmup_steps: null
weight_decay: 0.01
