"""Explains why a library could not load a model's files."""

import json

from ftswift.utils.errors import one_line


def describe_load_error(error: Exception, limit: int = 300) -> str:
    """Returns the cause as a clause. A library's own sentence is quoted, and a bare Python error is put into words."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    if isinstance(error, json.JSONDecodeError):
        return f"one of its files is not valid JSON, at line {error.lineno}"
    if isinstance(error, KeyError):
        return f"its files lack a setting or have an unknown one, {one_line(error, 80)}"
    if isinstance(error, TypeError | AttributeError):
        return "one of its settings is missing or has the wrong type"
    return one_line(error, limit)
