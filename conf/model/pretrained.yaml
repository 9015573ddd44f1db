# Fine-tunes the model that model.pretrained names.
