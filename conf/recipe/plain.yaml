# @package _global_
# Learns only the new speech, at the greatest speed. The model gets worse at all else.
model:
  window: fit
  blend: 1.0
data:
  replay: none
  style: as_written
  join_share: 0.0
validation:
  guard: false
