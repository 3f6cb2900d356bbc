"""Reading a user's text file, however an editor saved it."""

import codecs
from pathlib import Path

from ftswift.errors import InputError

# UTF-32 first: its little-endian mark begins with UTF-16's.
BYTE_ORDER_MARKS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)


def read_text(path: Path) -> str:
    """The file's text, with every line ending in a bare newline."""
    try:
        content = path.read_bytes()
    except FileNotFoundError as error:
        raise InputError(f"{path}: no such file. Check the path; it is read from {Path.cwd()}.") from error
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}). Name a readable file.") from error
    encoding = next((name for marks, name in BYTE_ORDER_MARKS if content.startswith(marks)), "utf-8")
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not {encoding.upper()} text. Save the file as UTF-8.") from error
    if "\0" in text:
        raise InputError(f"{path} is binary, or UTF-16 without a byte-order mark. Save it as UTF-8 text.")
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
