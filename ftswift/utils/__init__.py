"""Helpers that know nothing of training: errors, secrets, text and JSON files, durable writes, compatibility."""
