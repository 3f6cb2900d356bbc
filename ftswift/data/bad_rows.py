"""Collects the rows that cannot be used, and either stops for them or lists them as skipped."""

import json
import logging
from collections.abc import Iterable, Sequence

from ftswift.utils.errors import InputError

logger = logging.getLogger(__name__)

MAX_SHOWN = 4
BadRow = Sequence[str]
"""A bad row's origin and the cause."""


class BadRowError(Exception):
    """One row cannot be used. The message says why and how to fix it; the caller adds which row."""


class SkippableRowsError(InputError):
    """Some rows are bad and others are good, so `--skip_bad_rows` would let the command continue."""


class BadRows:
    """Counts bad rows, and keeps all of them if they are skipped or else the first few for the error message."""

    def __init__(self, *, skip: bool) -> None:
        self.listed: list[BadRow] = []
        self._skip, self.count = skip, 0

    def add(self, origin: str, cause: str) -> None:
        """Records one bad row."""
        self.count += 1
        if self._skip or len(self.listed) < MAX_SHOWN:
            self.listed.append((origin, cause))

    def raise_unless_skipped(self, *, any_good: bool) -> None:
        """Raises if there are bad rows, unless they are to be skipped and a good row is left."""
        if self.count and not (self._skip and any_good):
            causes = _summarize(self.listed, self.count)
            if any_good:
                raise SkippableRowsError(f"{causes} --skip_bad_rows goes on without bad rows.")
            raise InputError(causes)


def warn_about_skipped(rows: Sequence[BadRow], listed_in: object) -> None:
    """Logs how many rows were skipped, where they are listed, and the first cause."""
    if rows:
        logger.warning("Skipped %d bad row(s), listed in %s. %s", len(rows), listed_in, _summarize(rows[:1], 1))


def format_skipped_rows(rows: Iterable[BadRow]) -> str:
    """Formats bad rows as JSONL."""
    return "".join(json.dumps({"row": origin, "cause": cause}) + "\n" for origin, cause in rows)


def _summarize(rows: Sequence[BadRow], count: int) -> str:
    first = rows[:MAX_SHOWN]
    sentences = [
        f"{origin}: {'the same' if index and cause == first[index - 1][1] else cause}."
        for index, (origin, cause) in enumerate(first)
    ]
    return " ".join(sentences) + (f" Bad rows after these: {count - len(first):,}." if count > len(first) else "")
