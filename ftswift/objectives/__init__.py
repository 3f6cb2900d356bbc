"""Training objectives: each is a loss over a model's outputs, as a function of tensors that needs no Trainer."""
