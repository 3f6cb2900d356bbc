"""Images in rows: references to them, their validation and their tokens."""
