"""The mixins over transformers' Trainer, and their collaborators."""
