"""Turning a checkpoint into a model that stands alone."""
