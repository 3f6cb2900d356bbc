"""Results go to stdout; the library's log goes to stderr."""

import io
import json
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

from ftswift.data.display import printable
from ftswift_backends.placement import find_place

OUR_LOGGERS = ("ftswift", "ftswift_hub", "ftswift_backends")


class _AboveProgressBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + record.getMessage(), file=sys.stderr)


@contextmanager
def console() -> Iterator[None]:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # A file or pipe gets UTF-8 under any locale; a terminal gets what it can show.
            stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors="backslashreplace")
    handler = _AboveProgressBars()
    before = {logger: (logger.level, logger.propagate) for logger in map(logging.getLogger, OUR_LOGGERS)}
    for logger in before:
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False
    try:
        yield
    finally:
        for logger, (level, propagate) in before.items():
            logger.removeHandler(handler)
            logger.setLevel(level)
            logger.propagate = propagate


def is_first_rank() -> bool:
    """Under another launcher, every rank gets a command's result."""
    place = find_place()
    return place is None or place.rank == 0


def print_json(value: Any) -> None:
    print(json.dumps(value, ensure_ascii=False))


def print_piece(text: str) -> None:
    print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)
