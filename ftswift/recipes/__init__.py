"""Training methods. Each module names its options, data and objective, and `run/` does the rest."""
