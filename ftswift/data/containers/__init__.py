"""From the bytes of a file to its rows, each with the place where it starts."""
