"""The `TrainerCallback`s that ftswift adds."""
