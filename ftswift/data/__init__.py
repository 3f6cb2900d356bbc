"""File -> conversation -> tokens and labels -> batch. Reading imports no torch."""
