# @package _global_
# A shorter run than the default, since fewer steps forget less.
optim:
  target_steps: 150
