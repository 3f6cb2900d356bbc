"""Generating text from a loaded model."""
