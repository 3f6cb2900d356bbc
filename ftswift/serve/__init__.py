"""Keeps a model loaded between prompts: for Python callers, and behind OpenAI's HTTP API."""
