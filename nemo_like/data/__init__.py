"""Sources become rows of cuts, a seeded stream batches them, and the dataset makes tensors."""
