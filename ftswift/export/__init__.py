"""Exporting a checkpoint as a standalone model: merging an adapter, verifying it, GGUF and Ollama."""
