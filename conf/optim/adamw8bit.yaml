# AdamW with its two moments in 8 bits, which saves 6 bytes a parameter. It needs `pip install 'nemo_like[bitsandbytes]'`.
_target_: bitsandbytes.optim.AdamW8bit
betas: [0.9, 0.98]
eps: 1.0e-6
