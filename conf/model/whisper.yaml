pretrained: null  # a Hub id, a folder or a .ckpt
window: fit  # fit trains on the clip and a short tail; full pads to 30 s
decode_window: auto  # fit, full, or auto to let validation choose
spec_augment:
  freq_masks: 2
  freq_width: 0.15
  time_masks: 2
  time_width: 0.05
