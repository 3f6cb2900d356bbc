"""Helpers that know nothing of training: errors, text and JSON files, durable writes, library compatibility."""
