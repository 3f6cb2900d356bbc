"""Handles the images in rows: references to them, their validation, their tokens and their pixels."""
