"""Pushing runs and models to the hubs, and copying between them. Imports no torch."""
