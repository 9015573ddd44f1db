defaults:
  - csv
  - _self_

tensorboard:  # also logs to the run's tensorboard/
  _target_: lightning.pytorch.loggers.TensorBoardLogger
  name: tensorboard
  version: ""
  default_hp_metric: false
