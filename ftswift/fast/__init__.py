"""The tuned path: it changes the cost of a training step and never its result."""
