# After the warm-up, the rate falls along half a cosine to zero.
defaults:
  - linear
  - _self_

name: cosine
