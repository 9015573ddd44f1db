# After the warm-up, the rate stays at its peak.
defaults:
  - linear
  - _self_

name: constant
