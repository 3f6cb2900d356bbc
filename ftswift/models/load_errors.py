"""Explains why a library could not load a model's files."""

import json
import re

from safetensors import SafetensorError

from ftswift.utils.errors import one_line


def describe_load_error(error: Exception, limit: int = 300) -> str:
    """Returns the cause as a clause. A library's own sentence is quoted, and a bare Python error is put into words."""
    if isinstance(error, json.JSONDecodeError):
        return f"one of its files is not valid JSON, at line {error.lineno}"
    if isinstance(error, UnicodeDecodeError):
        return "one of its files is not UTF-8 text"
    if native := re.search(r"([^:]*) \(os error \d+\)", str(error)):  # from safetensors or tokenizers
        return f"one of its files cannot be read ({native[1].strip()})"
    if isinstance(error, SafetensorError):
        return f"a file of its weights is damaged ({one_line(error, limit)})"
    if isinstance(error, KeyError):
        return f"the setting or value {one_line(error, 80)} is missing from its files, or is not a known one"
    if isinstance(error, TypeError | AttributeError):
        return "one of its settings is missing or has the wrong type"
    if isinstance(error, ArithmeticError | IndexError):
        return "one of its settings is out of range"
    if is_shape_mismatch(error):
        return "its weights do not have the shapes that its config gives"
    if isinstance(error, OSError | ValueError | ImportError | RuntimeError):
        return one_line(error, limit)
    # A config's validation wraps the sentence that names the field, and tokenizers raises a plain Exception.
    return f"one of its files is not valid ({one_line(error.__cause__ or error, limit)})"


def is_shape_mismatch(error: BaseException) -> bool:
    """Tells whether transformers or torch refused weights for their shapes. Neither has an error class for that."""
    return isinstance(error, RuntimeError) and any(
        words in str(error) for words in ("ignore_mismatched_sizes", "size mismatch for")
    )
