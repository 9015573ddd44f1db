name: csv  # writes metrics.csv, and sends nothing anywhere
# Any other name holds a Lightning logger's _target_ and arguments.

# For logger=wandb. null leaves it to W&B's own variables, such as WANDB_PROJECT.
project: null
entity: null
run_name: null
offline: false  # keeps the log in the run's folder, for `wandb sync`
num_samples: 8  # validation rows shown with their audio; 0 sends no audio or text
