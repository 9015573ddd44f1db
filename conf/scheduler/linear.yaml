# After optim.warmup_steps, the rate falls in a straight line to zero.
name: linear
_target_: null  # a torch scheduler in its place, whose arguments are the other keys
