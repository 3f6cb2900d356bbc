"""Writing a checkpoint atomically, deciding when to save, and rotating old checkpoints out."""
