"""Typed option groups: the one source of flags, config keys, defaults and help. Imports no torch."""
