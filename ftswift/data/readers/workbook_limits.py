"""Bounds what openpyxl is given. It holds a cell whole, and a small xlsx file can unpack to gigabytes."""

import io
import shutil
import zipfile
from collections.abc import Iterator
from typing import IO

from ftswift.data.formats.values import MAX_ROW_CHARACTERS
from ftswift.utils.errors import InputError

HUGE_TEXT_MARK = "\ufdd0too large\ufdd0"
"""Stands for a text that was cut out. U+FDD0 is reserved for a program's own use, so no cell has it."""
BLOCK_BYTES = 2**20
MAX_COMPRESSION = 300
"""A usual sheet packs about 10 to 1, and one repeated letter 1,000 to 1."""


def without_huge_texts(file: IO[bytes], name: str) -> IO[bytes]:
    """Returns the workbook, or a copy in which `HUGE_TEXT_MARK` replaces each text that is past a row's limit."""
    with zipfile.ZipFile(file) as book:
        if all(part.file_size <= MAX_ROW_CHARACTERS for part in book.infolist()):
            return file
        with zipfile.ZipFile(copy := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as bounded:
            for part in book.infolist():
                with book.open(part) as source, bounded.open(part.filename, "w", force_zip64=True) as target:
                    if not part.filename.endswith(".xml"):
                        shutil.copyfileobj(source, target)
                        continue
                    is_dense, size = part.file_size > MAX_COMPRESSION * part.compress_size, 0
                    for piece in _cut_huge_texts(source):
                        size += target.write(piece)
                        if is_dense and size > 2 * MAX_ROW_CHARACTERS:  # many cells, each within the limit
                            raise InputError(
                                f"{name} unpacks to over {MAX_COMPRESSION} times its size, which is the limit. Shorten "
                                "its longest cells, or save it as CSV."
                            )
    return copy


def _cut_huge_texts(xml: IO[bytes]) -> Iterator[bytes]:
    """Yields the XML in pieces. A text has no "<", so finding a long one takes no parser."""
    since_tag, is_huge = bytearray(), False
    while block := xml.read(BLOCK_BYTES):
        first, last = block.find(b"<"), block.rfind(b"<")
        if not is_huge:
            since_tag += block if first < 0 else block[:first]
            if is_huge := len(since_tag) > MAX_ROW_CHARACTERS:
                since_tag[since_tag.find(b">") + 1 :] = HUGE_TEXT_MARK.encode()
        if first >= 0:
            yield bytes(since_tag)
            yield block[first:last]
            since_tag, is_huge = bytearray(block[last:]), False
    yield bytes(since_tag)
