"""Implements the `infer` and `eval` commands, their metrics, and validation by generation during training."""
