"""Describes vision-language models: their families, vision towers and projectors."""
