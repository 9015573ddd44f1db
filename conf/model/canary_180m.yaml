# A new model of the sizes of canary-180m-flash, whose vocabulary has 5,248 tokens.
defaults:
  - scratch
  - _self_

encoder: {name: fastconformer, width: 512, num_heads: 8, num_layers: 17, inner_width: 2048}
decoder: {width: 1024, num_heads: 8, num_layers: 4, inner_width: 4096}
spec_augment: {time_masks: 10}
vocab_size: 4096
