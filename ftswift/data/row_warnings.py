"""What is suspect in rows that are otherwise sound."""

import logging
import re
from collections.abc import Collection

import numpy as np

from ftswift.data.conversation import IMAGE_MARK, Conversation
from ftswift.data.dataset_splits import DatasetSplits
from ftswift.data.rows import Rows

logger = logging.getLogger(__name__)

USUAL_CONTROL_TOKENS = r"<[|\uff5c][^\s<>|]+[|\uff5c]>|\[/?INST\]|<(?:start|end)_of_turn>|(?<!<s>)</s>"


def warn_about_suspect_rows(selection: DatasetSplits, control_tokens: Collection[str] | None = None) -> None:
    """Without a model's own control tokens, those of the common families are looked for."""
    train = selection.train
    contents = train.metadata("content")
    repeats = np.ones(len(train), dtype=bool)
    repeats[np.unique(contents, return_index=True)[1]] = False
    _warn(train.where(repeats), "are duplicates of an earlier row")
    pattern = USUAL_CONTROL_TOKENS if control_tokens is None else "|".join(map(re.escape, control_tokens)) or "(?!)"
    _warn_of_control_tokens(selection.all_rows, re.compile(pattern))


def _warn_of_control_tokens(rows: Rows, pattern: re.Pattern[str]) -> None:
    found = [(row.origin, match.group()) for row in rows if (match := pattern.search(_own_text(row)))]
    if found:
        logger.warning(
            "%d row(s) hold a control token, which the model will take for the template's own; the first is %s, "
            "with %s.",
            len(found),
            *found[0],
        )


def _own_text(row: Conversation) -> str:
    text = "\n".join(message["content"] or "" for message in row.messages)
    return text.replace(IMAGE_MARK, " ") if row.images else text


def _warn(rows: Rows, what: str) -> None:
    if len(rows):
        logger.warning("%d row(s) %s; the first is %s.", len(rows), what, next(iter(rows)).origin)
