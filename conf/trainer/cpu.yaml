# One CPU process.
accelerator: cpu
