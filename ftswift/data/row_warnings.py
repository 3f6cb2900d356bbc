"""Warns about rows that are valid but probably not what the user meant."""

import logging
import re
from collections.abc import Collection

import numpy as np

from ftswift.data.conversation import IMAGE_PLACEHOLDER, Conversation
from ftswift.data.dataset_splits import DatasetSplits
from ftswift.data.rows import Rows

logger = logging.getLogger(__name__)

COMMON_CONTROL_TOKENS = r"<[|\uff5c][^\s<>|]+[|\uff5c]>|\[/?INST\]|<(?:start|end)_of_turn>|(?<!<s>)</s>"


def warn_about_suspect_rows(splits: DatasetSplits, control_tokens: Collection[str] | None = None) -> None:
    """Warns about duplicate rows, and about control tokens in a row's text.

    Without a model's own `control_tokens`, it looks for those of the common model families.
    """
    train = splits.train
    hashes = train.metadata("hash")
    is_duplicate = np.ones(len(train), dtype=bool)
    is_duplicate[np.unique(hashes, return_index=True)[1]] = False
    _warn(train.where(is_duplicate), "are duplicates of an earlier row")
    pattern = COMMON_CONTROL_TOKENS if control_tokens is None else "|".join(map(re.escape, control_tokens)) or "(?!)"
    _warn_about_control_tokens(splits.all_rows, re.compile(pattern))


def _warn_about_control_tokens(rows: Rows, pattern: re.Pattern[str]) -> None:
    found = [(row.origin, match.group()) for row in rows if (match := pattern.search(_message_text(row)))]
    if found:
        logger.warning(
            "%d row(s) hold a control token, which the model will take for the template's own; the first is %s, "
            "with %s.",
            len(found),
            *found[0],
        )


def _message_text(row: Conversation) -> str:
    text = "\n".join(message["content"] or "" for message in row.messages)
    return text.replace(IMAGE_PLACEHOLDER, " ") if row.images else text


def _warn(rows: Rows, what: str) -> None:
    if len(rows):
        logger.warning("%d row(s) %s; the first is %s.", len(rows), what, next(iter(rows)).origin)
