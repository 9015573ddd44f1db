# This script's own setting: the words that its users care about most.
terms: examples/demo/terms.txt

# Handed to nemo_like.train. Whatever is left out keeps its default.
train:
  model:
    pretrained: openai/whisper-tiny
  data:
    train: examples/demo/train.jsonl
    test: examples/demo/test.jsonl
  trainer:
    max_epochs: 4
  out: runs/hydra

# The run's folder holds its config, so Hydra need not make a folder of its own.
defaults:
  - _self_
  - override hydra/job_logging: none
hydra:
  output_subdir: null
  run:
    dir: .
