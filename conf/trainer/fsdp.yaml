# Every GPU, each with a shard of the weights, gradients and optimiser state (FSDP2).
strategy: fsdp
devices: auto
