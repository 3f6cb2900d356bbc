"""What a row carries beside its text: images, and the facts that evaluation reads."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ftswift.data.bad_rows import BadRowError
from ftswift.data.conversation import IMAGE_MARK, Conversation, count_marks
from ftswift.data.formats.values import is_blank, plain_json, structure_of
from ftswift.data.images.references import reference_to

IMAGE_KEYS = ("images", "image")
BOX_KEYS = ("box", "bbox")
PLACE_KEYS = ("episode", "step")
ATTACHED_KEYS = frozenset((*IMAGE_KEYS, *BOX_KEYS, *PLACE_KEYS))


def attached(conversation: Conversation, row: Mapping[str, Any], in_turns: Sequence[Any], folder: Path) -> Conversation:
    """`in_turns` are the images that content parts gave."""
    if not in_turns and ATTACHED_KEYS.isdisjoint(row):
        return conversation
    listed = [_as_list(row[key], key) for key in IMAGE_KEYS if not is_blank(row.get(key))]
    if len(listed) + bool(in_turns) > 1:
        raise BadRowError('the row has images in two places; keep them in "images", or in its content parts')
    images = [reference_to(image, folder) for image in (listed[0] if listed else in_turns)]
    if images and conversation.text is not None:
        raise BadRowError("the row is plain text with an image; make it a question and an answer")
    if conversation.text is not None:
        return conversation
    return replace(with_images(conversation, images), extras=_extras(row, has_images=bool(images)))


def with_images(conversation: Conversation, images: Sequence[str]) -> Conversation:
    """Where the text has no mark at all, the images open the first question."""
    if not images:
        return conversation
    messages = list(conversation.messages)
    if count_marks([message for message in messages if message["role"] == "assistant"]):
        raise BadRowError(f"an answer holds {IMAGE_MARK}; a model reads images, so move it to a question")
    first = next((turn for turn, message in enumerate(messages) if message["role"] == "user"), None)
    if first is not None and not count_marks(messages):
        messages[first] = messages[first] | {"content": IMAGE_MARK * len(images) + messages[first]["content"]}
    if (marks := count_marks(messages)) != len(images):
        raise BadRowError(marks_disagree(marks, len(images)))
    return replace(conversation, messages=tuple(messages), images=tuple(images))


def marks_disagree(marks: int, images: int) -> str:
    return f"the row has {marks} {IMAGE_MARK} mark(s) and {images} image(s); give one mark for each image"


def _as_list(value: Any, key: str) -> Sequence[Any]:
    if hasattr(value, "tolist") or (isinstance(value, str) and value.lstrip().startswith("[")):
        value = structure_of(value, f'"{key}"')
    return value if isinstance(value, list | tuple) else [value]


def _extras(row: Mapping[str, Any], *, has_images: bool) -> dict[str, Any]:
    """In a row of text, a column of one of these names may mean anything, and is no fault."""
    extras: dict[str, Any] = {}
    if key := next((key for key in BOX_KEYS if not is_blank(row.get(key))), None):
        if box := _four_numbers(row[key]):
            extras["box"] = box
        elif has_images:
            raise BadRowError(f'"{key}" is not four numbers; write left, top, right, bottom, or add --columns {key}=_')
    for key in PLACE_KEYS:
        if isinstance(value := row.get(key), str | int | float) and not is_blank(value):
            is_count = isinstance(value, str) and value.isascii() and value.isdecimal() and len(value) < 19
            extras[key] = int(value) if is_count and key == "step" else plain_json(value, f'"{key}"')
    return extras


def _four_numbers(value: Any) -> list[float] | None:
    try:
        box = plain_json(structure_of(value, "the box"), "the box")
    except BadRowError:
        return None
    are_numbers = isinstance(box, list) and all(isinstance(it, int | float) and abs(it) < math.inf for it in box)
    return box if are_numbers and len(box) == 4 else None
