pretrained: null  # a Hub id, a folder or a .ckpt
window: fit  # fit trains on the clip and a short tail; full pads to 30 s
decode_window: auto  # fit, full, or auto to let validation choose
spec_augment:
  freq_masks: 1
  freq_width: 0.12
  time_masks: 1
  time_width: 0.05
