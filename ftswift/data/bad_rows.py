"""Rows that cannot be used: stopping for them, or listing them and going on."""

import json
import logging
from collections.abc import Iterable, Sequence

from ftswift.utils.errors import InputError

logger = logging.getLogger(__name__)

SHOWN = 4
BadRow = Sequence[str]
"""Its origin and the cause."""


class BadRowError(Exception):
    """What is wrong with one row, and how to mend it. The caller knows which row."""


class SkippableRowsError(InputError):
    """`--skip_bad_rows` would go on."""


class BadRows:
    def __init__(self, *, skip: bool) -> None:
        self.listed: list[BadRow] = []
        self._skip, self.count = skip, 0

    def add(self, origin: str, cause: str) -> None:
        self.count += 1
        if self._skip or len(self.listed) < SHOWN:
            self.listed.append((origin, cause))

    def refuse(self, *, any_good: bool) -> None:
        """Unless they are to be skipped, and something is left."""
        if self.count and not (self._skip and any_good):
            causes = _first_few(self.listed, self.count)
            if any_good:
                raise SkippableRowsError(f"{causes} --skip_bad_rows goes on without bad rows.")
            raise InputError(causes)


def warn_of_skipped(rows: Sequence[BadRow], listed_in: object) -> None:
    if rows:
        logger.warning("Skipped %d bad row(s), listed in %s. %s", len(rows), listed_in, _first_few(rows[:1], 1))


def skipped_rows_text(rows: Iterable[BadRow]) -> str:
    return "".join(json.dumps({"row": origin, "cause": cause}) + "\n" for origin, cause in rows)


def _first_few(rows: Sequence[BadRow], count: int) -> str:
    shown = rows[:SHOWN]
    sentences = [
        f"{origin}: {'the same' if index and cause == shown[index - 1][1] else cause}."
        for index, (origin, cause) in enumerate(shown)
    ]
    return " ".join(sentences) + (f" Bad rows after these: {count - len(shown):,}." if count > len(shown) else "")
