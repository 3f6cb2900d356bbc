"""Choosing a checkpoint to resume, checking that it fits the run, and restoring its state."""
