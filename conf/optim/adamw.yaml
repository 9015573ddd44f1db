lr: null  # the peak rate
warmup_steps: null
weight_decay: 0.01
