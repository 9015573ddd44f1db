# A new model with an encoder of your own: set model.encoder.name and that encoder's arguments.
encoder:
  name: null
decoder: {width: 144, num_heads: 4, num_layers: 2, inner_width: 576, max_positions: 1024, dropout: 0.1}
spec_augment: {freq_masks: 2, freq_width: 0.2, time_masks: 4, time_width: 0.05}
