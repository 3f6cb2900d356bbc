"""Saving, rotating and resuming checkpoints. `manager.py` is the way in."""
