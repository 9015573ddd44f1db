pretrained: null  # a Hub id, a folder, a .nemo or a .ckpt
add_languages: []  # codes, or {code, like} or {code, replace}
window: own  # Whisper: own (as the model decodes), fit, full, or sampled (a cheap stand-in for full)
decode_window: auto  # fit, full, or auto to let validation choose
freeze: []  # names of parts, such as encoder or decoder.layers.0
lora:
  rank: null  # null trains the weights themselves
  alpha: null  # twice the rank
  dropout: 0.0
  layers: [layers]  # names of parts, whose linear layers get adapters
blend: auto  # the share of the trained weights in the result, or auto to let validation choose
loss_on_prompt: false
activation_checkpointing: false
compile: false  # torch.compile for each layer, meant for a long run on a GPU
label_smoothing: 0.0
dropout: null  # in every layer; null keeps the model's own
token_dropout: 0.0  # the share of earlier tokens hidden from the decoder
spec_augment:
  freq_masks: 1
  freq_width: 0.12
  time_masks: 1
  time_width: 0.05
vocab_size: 1024  # the most pieces to learn, for a new model or a language added to Canary

# Only for a new model. A pretrained one brings its own.
encoder: null
decoder: null
prompt: canary2
tokenizer: null  # a SentencePiece .model or a Canary model; null builds one from data.train
