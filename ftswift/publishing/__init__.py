"""Pushing runs and models to the hubs, and copying between them. Imports no torch.

This package decides what a push holds. `ftswift_hub` queues, sends and retries it, and knows nothing of runs,
checkpoints or strategies.
"""
