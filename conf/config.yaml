# The defaults come from the dataclasses in nemo_like/training/config.py, and docs/settings.md lists them.
# Each file in the folders here changes a few of them.
defaults:
  - nemo_like_settings
  - _self_
  - model: pretrained
  - data: default
  - optim: adamw
  - scheduler: linear
  - trainer: auto
  - logger: csv
  - recipe: null
