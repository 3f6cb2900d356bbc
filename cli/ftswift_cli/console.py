"""The command's output: results go to stdout, and the library's log to stderr.

Only this module may print, so that no path, prompt or row reaches the terminal with its control characters.
"""

import errno
import io
import json
import logging
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any, TextIO, cast

from tqdm import tqdm

from ftswift.utils.escaping import printable, printable_json
from ftswift_backends.placement import find_rank_info

OUR_LOGGERS = ("ftswift", "ftswift_hub", "ftswift_backends")
COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*m")


class _EscapingRecord(logging.LogRecord):
    """Escapes other libraries' messages, which name our paths and go to their own handlers. They lose their colours."""

    def getMessage(self) -> str:
        text = super().getMessage()
        return text if str(self.name).partition(".")[0] in OUR_LOGGERS else printable(COLOUR_CODE.sub("", text))


class _TqdmHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        text = self.format(record)  # a styled record has escaped its own text, and then coloured it
        tqdm.write(prefix + (text if getattr(record, "styled", False) else printable(text)), file=sys.stderr)


class _PipeSafeStream:
    """A stream that drops its text once the reader or terminal has gone, so that the work goes on."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._ignore_closed_reader():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._ignore_closed_reader():
            self._stream.flush()

    @contextmanager
    def _ignore_closed_reader(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO, errno.ECONNRESET):
                raise
            discard(self._stream)


def discard(stream: TextIO) -> None:
    """Redirects a stream to the null device.

    It does so at the descriptor, so that it holds for child processes and for Python's flush at exit.
    """
    with Path(os.devnull).open("wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


@contextmanager
def pipe_safe_stdout() -> Iterator[None]:
    """Lets the block go on when stdout's reader leaves, for a command whose result is on disk or on a hub."""
    with redirect_stdout(cast(TextIO, _PipeSafeStream(sys.stdout))):
        yield
        sys.stdout.flush()


@contextmanager
def console() -> Iterator[None]:
    """Sets the streams' encoding, and prints the library's log to stderr during the block."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # A file or pipe gets UTF-8 under any locale; a terminal gets what it can show.
            stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors="backslashreplace")
    handler, record_factory = _TqdmHandler(), logging.getLogRecordFactory()
    logging.setLogRecordFactory(_EscapingRecord)
    before = {logger: (logger.level, logger.propagate) for logger in map(logging.getLogger, OUR_LOGGERS)}
    for logger in before:
        logger.addHandler(handler)
        logger.setLevel(logging.DEBUG if os.environ.get("FTSWIFT_DEBUG") == "1" else logging.INFO)
        logger.propagate = False
    try:
        with redirect_stderr(cast(TextIO, _PipeSafeStream(sys.stderr))):
            yield
    finally:
        logging.setLogRecordFactory(record_factory)
        for logger, (level, propagate) in before.items():
            logger.removeHandler(handler)
            logger.setLevel(level)
            logger.propagate = propagate


def is_first_rank() -> bool:
    """Says whether this process should print the result, which under an outside launcher every rank gets."""
    rank_info = find_rank_info()
    return rank_info is None or rank_info.rank == 0


def echo(
    value: object = "", *, file: TextIO | None = None, end: str = "\n", flush: bool = False, styled: bool = False
) -> None:
    """Prints a value with its control characters escaped. `styled` text was escaped before it was coloured."""
    print(value if styled else printable(str(value)), file=file, end=end, flush=flush)


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """Prints rows in aligned columns."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def print_json(value: Any) -> None:
    """Prints a value as one line of JSON."""
    print(printable_json(json.dumps(value, ensure_ascii=False)))


def print_piece(text: str) -> None:
    """Prints a piece of streamed text at once, without a newline."""
    print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)
