# A new model of the sizes of canary-1b-v2.
defaults:
  - canary_180m
  - _self_

encoder: {width: 1024, num_layers: 32, inner_width: 4096}
decoder: {num_layers: 8}
