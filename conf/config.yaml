# null stands for a default that is worked out from the model, the data or the hardware.
defaults:
  - _self_
  - model: pretrained
  - data: default
  - optim: adamw
  - trainer: auto
  - logger: csv
  - recipe: null

out: null
seed: 0

validation:
  metric: wer  # picks the best model: wer, cer, raw_wer or loss
  normalizer: auto  # auto, english, basic or none

checkpoint:
  every_n_steps: null  # besides the checkpoint at each validation
