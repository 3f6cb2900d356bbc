"""Turns data files into conversations, then into token ids and labels, then into batches.

`readers/` opens containers, `formats/` parses rows, and `templates/` renders, tokenizes and masks labels. Reading
imports no torch.
"""
