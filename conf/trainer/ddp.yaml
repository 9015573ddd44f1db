# Every GPU, each with the whole model.
strategy: ddp
devices: auto
