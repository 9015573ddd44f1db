# @package _global_
# A new language needs more and larger steps than new jargon does, and so more guards against memorising.
optim:
  lr_scale: 4.0
  target_steps: 1000
  max_passes: 18
data:
  speed_change: 0.1
model:
  token_dropout: 0.15
  spec_augment: {freq_masks: 2, freq_width: 0.2, time_masks: 3, time_width: 0.05}
validation:
  metric: cer  # WER stays near 100% for a long time, and so cannot rank early models
