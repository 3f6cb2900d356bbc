"""What is on disk: file names, the run's record, checkpoint manifests, and migrations from older versions."""
