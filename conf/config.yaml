# null stands for a default that is worked out from the model, the data or the hardware.
defaults:
  - _self_
  - model: pretrained
  - data: default
  - optim: adamw
  - scheduler: linear
  - trainer: auto
  - logger: csv
  - recipe: null

out: null
seed: 0

module: {}  # _target_ is a subclass of SpeechModule, and the other keys are its own arguments
callbacks: {}  # each name holds a Lightning callback's _target_ and arguments

validation:
  metric: wer  # picks the best model: wer, cer, raw_wer or loss
  normalizer: auto  # auto, english, basic or none
  patience: null  # stops after this many validations with no gain
  guard: true  # prefers a model that is not clearly worse at anything else

teacher:  # the starting model, where it labels speech
  labels_train: false  # whether its labels replace the text of data.train
  max_hours: 10  # of each setting's speech; more is sampled down to this

checkpoint:
  every_n_steps: null  # besides the checkpoint at each validation
  every_minutes: 10
  keep_best: 3
  average: false  # also saves and scores the mean of the best
