# @package _global_
# For a language that the model lacks. It needs more and larger steps than new jargon does, and must be
# learnt sound by sound.
optim:
  lr_scale: 4.0
  target_steps: 1000
  max_passes: 12
data:
  speed_change: 0.1
  token_splitting: 0.3
validation:
  metric: cer  # WER stays near 100% for a long time, and so cannot rank early models
