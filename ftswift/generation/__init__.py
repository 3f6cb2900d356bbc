"""Generates text from a loaded model."""
