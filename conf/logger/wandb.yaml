# Also logs to Weights & Biases.
name: wandb
