# Small enough to train from scratch on a laptop.
defaults:
  - scratch
  - _self_

encoder:
  name: fastconformer
  width: 144
  num_heads: 4
  num_layers: 4
  inner_width: 576
  num_mels: 80
  subsampling_channels: 64
vocab_size: 512
