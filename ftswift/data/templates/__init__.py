"""Renders conversations with a chat template, tokenizes them and masks their labels."""
