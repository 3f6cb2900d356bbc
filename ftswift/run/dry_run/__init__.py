"""`--dry_run`: what a run would do and need, worked out without loading weights."""
