# A new Canary that is small enough to train from scratch on a laptop.
defaults:
  - scratch
  - _self_

encoder:
  name: fastconformer
  width: 144
  num_heads: 4
  num_layers: 4
  inner_width: 576
  # Wide bands and a strong input let so small a model get past the stall at the start of training.
  num_mels: 40
  scale_input: true
  subsampling_channels: 64
vocab_size: 512
