"""Finds, loads, quantizes and adapts models."""
