# One GPU.
accelerator: gpu
