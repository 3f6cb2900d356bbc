"""The keys and column names that rows are known by."""

import re

from ftswift.data.formats.attachments import BOX_KEYS, IMAGE_KEYS, TRAJECTORY_KEYS, VIDEO_KEYS
from ftswift.data.formats.messages import AUDIO_KEYS

TURN_KEYS = ("messages", "conversations", "conversation")
PAIRS = (("instruction", "output"), ("query", "response"), ("prompt", "completion"), ("question", "answer"))
QUESTION_KEYS, ANSWER_KEYS = zip(*PAIRS, strict=True)
PAIR_EXTRAS = ("system", "system_prompt", "history", "tools", "reasoning_content")
DROP_COLUMN = "_"
COLUMN_TARGETS = (
    *TURN_KEYS,
    *QUESTION_KEYS,
    *ANSWER_KEYS,
    "input",
    "text",
    *PAIR_EXTRAS,
    "images",
    "videos",
    "box",
    *TRAJECTORY_KEYS,
    DROP_COLUMN,
)
"""The names that `--columns` may give a column."""
PREFERENCE_KEYS = ("chosen", "rejected", "rejected_response")
KNOWN_KEYS = frozenset(
    {*COLUMN_TARGETS, *PREFERENCE_KEYS, *AUDIO_KEYS, *IMAGE_KEYS, *VIDEO_KEYS}
    - {DROP_COLUMN, *BOX_KEYS, *TRAJECTORY_KEYS}
)
SYSTEM_COLUMN = re.compile(r"sys(tem)?[ _-]?(prompt|message|msg|instructions?|text)")
INPUT_COLUMN = re.compile(r"input[ _-]?text")
WRAPPER_KEYS = ("data", "dataset", "examples", "instances", "items", "records", "rows", "samples", "train")
"""The keys under which a JSON object may hold the list of rows."""


def usual_key(name: str) -> str:
    """Returns our name for a column that people spell in many ways, and any other name as it is."""
    return "system_prompt" if SYSTEM_COLUMN.fullmatch(name) else "input" if INPUT_COLUMN.fullmatch(name) else name
