model:
  pretrained: base
  add_languages: []
  encoder: null
  decoder: null
  prompt: canary2
  tokenizer: null
  vocab_size: 1024
  loss_on_prompt: false
  activation_checkpointing: false
  compile: false
  token_dropout: 0.0
  window: fit
  decode_window: auto
  spec_augment:
    freq_masks: 1.0
    freq_width: 0.12
    time_masks: 1.0
    time_width: 0.05
  freeze: []
  lora:
    rank: null
    alpha: null
    dropout: 0.0
    layers:
    - layers
  blend: 1.0
data:
  train: train.jsonl
  val: train.jsonl
  test: null
  replay: null
  replay_ratio: 1.0
  general: null
  language: null
  codec: null
  batch_duration: 30.0
  batch_tokens: null
  temperature: 1.0
  tokens_per_epoch: null
  shuffle_buffer: null
  min_duration: null
  max_duration: null
  min_tokens_per_second: null
  max_tokens_per_second: null
  speed_change: null
  gain_db: 0.0
  noise: null
  noise_share: 0.5
  reverb_share: 0.0
  telephone_share: 0.0
  token_splitting: 0.0
  num_workers: null
  pin_memory: null
  prefetch_factor: 2
  profile: false
  probe_memory: null
optim:
  lr: 0.03
  lr_scale: 1.0
  target_steps: null
  max_passes: null
  warmup_steps: null
  weight_decay: 0.01
validation:
  metric: loss
  normalizer: auto
  patience: null
checkpoint:
  every_n_steps: null
  every_minutes: 10.0
  keep_best: 1
  average: false
teacher:
  labels_train: false
  max_hours: 10.0
logger:
  name: csv
  project: null
  entity: null
  run_name: null
  offline: false
  num_samples: 8
trainer:
  accelerator: cpu
  devices: 1
  precision: 32
  max_steps: 2
  accumulate_grad_batches: 1
  gradient_clip_val: 1.0
  log_every_n_steps: 1
  max_epochs: -1
seed: 0
out: run
