"""Parses what a row carries beside its text: images, and the fields that evaluation reads."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ftswift.data.bad_rows import BadRowError
from ftswift.data.conversation import IMAGE_PLACEHOLDER, Conversation, count_image_placeholders
from ftswift.data.formats.values import is_blank, to_json_value, to_structure
from ftswift.data.images.references import to_image_reference

IMAGE_KEYS = ("images", "image")
BOX_KEYS = ("box", "bbox")
TRAJECTORY_KEYS = ("episode", "step")
ATTACHMENT_KEYS = frozenset((*IMAGE_KEYS, *BOX_KEYS, *TRAJECTORY_KEYS))


def add_attachments(
    conversation: Conversation, row: Mapping[str, Any], part_images: Sequence[Any], folder: Path
) -> Conversation:
    """Adds the row's images and evaluation fields to its conversation. `part_images` came from content parts."""
    if not part_images and ATTACHMENT_KEYS.isdisjoint(row):
        return conversation
    listed = [_as_list(row[key], key) for key in IMAGE_KEYS if not is_blank(row.get(key))]
    if len(listed) + bool(part_images) > 1:
        raise BadRowError('the row has images in two places; keep them in "images", or in its content parts')
    images = [to_image_reference(image, folder) for image in (listed[0] if listed else part_images)]
    if images and conversation.text is not None:
        raise BadRowError("the row is plain text with an image; make it a question and an answer")
    if conversation.text is not None:
        return conversation
    return replace(with_images(conversation, images), extras=_parse_extras(row, has_images=bool(images)))


def with_images(conversation: Conversation, images: Sequence[str]) -> Conversation:
    """Attaches images to a conversation. If its text has no placeholder, they go before the first question."""
    if not images:
        return conversation
    messages = list(conversation.messages)
    if count_image_placeholders([message for message in messages if message["role"] == "assistant"]):
        raise BadRowError(f"an answer holds {IMAGE_PLACEHOLDER}; a model reads images, so move it to a question")
    first = next((turn for turn, message in enumerate(messages) if message["role"] == "user"), None)
    if first is not None and not count_image_placeholders(messages):
        messages[first] = messages[first] | {"content": IMAGE_PLACEHOLDER * len(images) + messages[first]["content"]}
    if (placeholders := count_image_placeholders(messages)) != len(images):
        raise BadRowError(describe_placeholder_mismatch(placeholders, len(images)))
    return replace(conversation, messages=tuple(messages), images=tuple(images))


def describe_placeholder_mismatch(placeholders: int, images: int) -> str:
    """Returns the cause for a row whose placeholders and images differ in number."""
    return f"the row has {placeholders} {IMAGE_PLACEHOLDER} mark(s) and {images} image(s); give one mark for each image"


def _as_list(value: Any, key: str) -> Sequence[Any]:
    if hasattr(value, "tolist") or (isinstance(value, str) and value.lstrip().startswith("[")):
        value = to_structure(value, f'"{key}"')
    return value if isinstance(value, list | tuple) else [value]


def _parse_extras(row: Mapping[str, Any], *, has_images: bool) -> dict[str, Any]:
    """Reads `box`, `episode` and `step`. In a text-only row these names may mean anything, so none is an error."""
    extras: dict[str, Any] = {}
    if key := next((key for key in BOX_KEYS if not is_blank(row.get(key))), None):
        if box := _parse_box(row[key]):
            extras["box"] = box
        elif has_images:
            raise BadRowError(f'"{key}" is not four numbers; write left, top, right, bottom, or add --columns {key}=_')
    for key in TRAJECTORY_KEYS:
        if isinstance(value := row.get(key), str | int | float) and not is_blank(value):
            is_count = isinstance(value, str) and value.isascii() and value.isdecimal() and len(value) < 19
            extras[key] = int(value) if is_count and key == "step" else to_json_value(value, f'"{key}"')
    return extras


def _parse_box(value: Any) -> list[float] | None:
    try:
        box = to_json_value(to_structure(value, "the box"), "the box")
    except BadRowError:
        return None
    are_numbers = isinstance(box, list) and all(
        isinstance(number, int | float) and abs(number) < math.inf for number in box
    )
    return box if are_numbers and len(box) == 4 else None
