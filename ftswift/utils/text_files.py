"""Reads a user's text file, whichever Unicode encoding and line ends an editor saved it with."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path

from ftswift.utils.errors import InputError

CHUNK_SIZE = 2**16
BOM_ENCODINGS = ("utf-8-sig", "utf-16", "utf-32")
NOT_TEXT = re.compile("[\0\udc80-\udcff]")
"""A NUL, or a byte that `surrogateescape` could not decode. Finding it in the text gives its line."""


def open_file(path: Path) -> io.BufferedReader:
    """Opens a file for reading bytes, or raises an `InputError` that says why it cannot."""
    try:
        return path.open("rb")
    except FileNotFoundError as error:
        raise InputError(f"{path}: no such file. Check the path; it is read from {Path.cwd()}.") from error
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}). Name a readable file.") from error


def read_text(path: Path) -> str:
    """Returns a file's text, with every line ending in a bare newline."""
    return "".join(read_text_chunks(open_file(path), str(path)))


def read_text_chunks(
    file: io.BufferedReader, name: str, encoding: str | None = None, *, hint: str = ""
) -> Iterator[str]:
    """Yields a file's text in chunks, with every line ending in a bare newline, and then closes the file.

    `encoding` applies only to a file that has no byte-order mark and is not UTF-8, because a command may mix files and
    the wrong codec garbles text in silence. With it, `file` must be seekable. `hint` ends the advice in an error.
    """
    if (detected := json.detect_encoding(file.peek(4)[:4])) in BOM_ENCODINGS:
        encoding = detected
    elif encoding is None or _is_utf8(file):
        encoding = "utf-8"
    wrong_encoding = (
        f"not {encoding.upper().removesuffix('-SIG')} text, so the file has another encoding, such as GBK or "
        f"Windows-1252. Save it as UTF-8{hint}"
    )
    binary = "a NUL character, so the file is binary, or UTF-16 without a byte-order mark. Save it as UTF-8 text"
    line = 1
    with io.TextIOWrapper(file, encoding, errors="surrogateescape") as text:
        try:
            while chunk := text.read(CHUNK_SIZE):
                if found := NOT_TEXT.search(chunk):
                    line += chunk.count("\n", 0, found.start())
                    cause = binary if found[0] == "\0" else wrong_encoding
                    raise InputError(f"{name}, line {line}: {cause}.")
                line += chunk.count("\n")
                yield chunk
        except UnicodeError as error:  # broken UTF-16 and UTF-32 cannot be escaped
            raise InputError(f"{name}, line {line} or later: {wrong_encoding}.") from error


def _is_utf8(file: io.BufferedReader) -> bool:
    """Tells whether the file's first non-ASCII bytes are UTF-8, and rewinds it."""
    while (block := file.read(CHUNK_SIZE)) and block.isascii():
        pass
    block += file.read(CHUNK_SIZE)
    file.seek(0)
    try:
        return not codecs.getincrementaldecoder("utf-8")().decode(block).isascii()
    except UnicodeDecodeError:
        return False
