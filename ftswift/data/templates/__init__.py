"""Rendering conversations with a chat template, tokenizing them and masking their labels."""
