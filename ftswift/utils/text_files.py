"""Reading a user's text file, however an editor saved it."""

import codecs
import io
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from ftswift.utils.errors import InputError

CHUNK_BYTES = 2**16
# UTF-32 first: its little-endian mark begins with UTF-16's.
BYTE_ORDER_MARKS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
    ((codecs.BOM_UTF8,), "utf-8-sig"),
)


def open_file(path: Path) -> io.BufferedReader:
    try:
        return path.open("rb")
    except FileNotFoundError as error:
        raise InputError(f"{path}: no such file. Check the path; it is read from {Path.cwd()}.") from error
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}). Name a readable file.") from error


def read_text(path: Path) -> str:
    """The file's text, with every line ending in a bare newline."""
    with open_file(path) as file:
        return "".join(text_chunks(file, str(path)))


def text_chunks(file: IO[bytes], name: str, encoding: str | None = None, *, other_way: str = "") -> Iterator[str]:
    """The same in pieces. `encoding` is for a file that is not Unicode, so that one setting serves a mix of files."""
    content, line = file.read(CHUNK_BYTES), 1
    marked = next((known for marks, known in BYTE_ORDER_MARKS if content.startswith(marks)), None)
    may_be_utf8 = not marked and encoding is not None and "a".encode(encoding) == b"a"
    encoding = marked or encoding or "utf-8"
    decoder, newlines = codecs.getincrementaldecoder(encoding)(), io.IncrementalNewlineDecoder(None, translate=True)
    while True:
        if may_be_utf8 and not content.isascii():
            content, may_be_utf8 = content + file.read(CHUNK_BYTES), False
            if _begins_as_utf8(content):
                encoding, decoder = "utf-8", codecs.getincrementaldecoder("utf-8")()
        try:
            text = newlines.decode(decoder.decode(content, final=not content), final=not content)
        except UnicodeError as error:
            before = error.object[: error.start] if isinstance(error, UnicodeDecodeError) else b""
            line += before.count(b"\n")
            raise InputError(
                f"{name}, line {line}: not {encoding.upper().removesuffix('-SIG')} text, so the file has another "
                f"encoding, such as GBK or Windows-1252. Save it as UTF-8{other_way}."
            ) from error
        if "\0" in text:
            line += text.count("\n", 0, text.index("\0"))
            raise InputError(
                f"{name}, line {line}: a NUL character, so the file is binary, or UTF-16 without a byte-order mark. "
                "Save it as UTF-8 text."
            )
        line += text.count("\n")
        if text:
            yield text
        if not content:
            return
        content = file.read(CHUNK_BYTES)


def _begins_as_utf8(content: bytes) -> bool:
    try:
        return not codecs.getincrementaldecoder("utf-8")().decode(content).isascii()
    except UnicodeDecodeError:
        return False
