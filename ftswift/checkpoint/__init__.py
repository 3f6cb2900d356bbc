"""Run folders and checkpoints: writing, finding and describing them."""
