"""Parses what a row carries beside its text: images, videos, and the fields that evaluation reads."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from ftswift.data.bad_rows import BadRowError
from ftswift.data.conversation import (
    IMAGE_PLACEHOLDER,
    VIDEO_PLACEHOLDER,
    Conversation,
    Message,
    count_image_placeholders,
)
from ftswift.data.formats.values import is_blank, to_json_value, to_structure
from ftswift.data.images.references import DATA_URL_PREFIX, to_image_reference

IMAGE_KEYS, VIDEO_KEYS = ("images", "image"), ("videos", "video")
BOX_KEYS = ("box", "bbox")
TRAJECTORY_KEYS = ("episode", "step")
ATTACHMENT_KEYS = frozenset((*IMAGE_KEYS, *VIDEO_KEYS, *BOX_KEYS, *TRAJECTORY_KEYS))


class VideoPart(NamedTuple):
    """A video among a question's content parts. Without a source, it stands for the next in the row's "videos"."""

    source: Any


def add_attachments(
    conversation: Conversation, row: Mapping[str, Any], parts: Sequence[Any], folder: Path
) -> Conversation:
    """Adds the row's images, videos and evaluation fields to its conversation. `parts` came from content parts."""
    if not parts and ATTACHMENT_KEYS.isdisjoint(row):
        return conversation
    video_parts = [part.source for part in parts if isinstance(part, VideoPart)]
    given = _from_one_place(row, IMAGE_KEYS, [part for part in parts if not isinstance(part, VideoPart)])
    images = [to_image_reference(image, folder) for image in given]
    videos = [
        _video_source(video, folder) for video in _from_one_place(row, VIDEO_KEYS, list(filter(None, video_parts)))
    ]
    if (images or videos) and conversation.text is not None:
        raise BadRowError(
            f"the row is plain text with {'an image' if images else 'a video'}; make it a question and an answer"
        )
    if conversation.text is not None:
        return conversation
    conversation = with_images(conversation, images)
    if videos or video_parts:
        messages = _with_marks(conversation.messages, VIDEO_PLACEHOLDER, len(videos))
        conversation = replace(
            conversation, messages=_with_marks(messages, IMAGE_PLACEHOLDER, len(images))
        ).with_videos(videos)
    return replace(conversation, extras=_parse_extras(row, has_images=bool(images)))


def with_images(conversation: Conversation, images: Sequence[str]) -> Conversation:
    """Attaches images to a conversation. If its text has no placeholder, they go before the first question."""
    if not images:
        return conversation
    return replace(
        conversation, messages=_with_marks(conversation.messages, IMAGE_PLACEHOLDER, len(images)), images=tuple(images)
    )


def describe_placeholder_mismatch(placeholders: int, count: int, mark: str = IMAGE_PLACEHOLDER) -> str:
    """Returns the cause for a row whose placeholders differ in number from its images, or from its videos."""
    kind = mark.strip("<>")
    return f"the row has {placeholders} {mark} mark(s) and {count} {kind}(s); give one mark for each {kind}"


def _with_marks(turns: Sequence[Message], mark: str, count: int) -> tuple[Message, ...]:
    messages = list(turns)
    if count_image_placeholders([message for message in messages if message["role"] == "assistant"], mark):
        raise BadRowError(f"an answer holds {mark}; a model reads {mark.strip('<>')}s, so move it to a question")
    first = next((turn for turn, message in enumerate(messages) if message["role"] == "user"), None)
    if first is not None and not count_image_placeholders(messages, mark):
        messages[first] = messages[first] | {"content": mark * count + messages[first]["content"]}
    if (placeholders := count_image_placeholders(messages, mark)) != count:
        raise BadRowError(describe_placeholder_mismatch(placeholders, count, mark))
    return tuple(messages)


def _from_one_place(row: Mapping[str, Any], keys: Sequence[str], from_parts: Sequence[Any]) -> Sequence[Any]:
    listed = [_as_list(row[key], key) for key in keys if not is_blank(row.get(key))]
    if len(listed) + bool(from_parts) > 1:
        raise BadRowError(f'the row has {keys[0]} in two places; keep them in "{keys[0]}", or in its content parts')
    return listed[0] if listed else from_parts


def _video_source(value: Any, folder: Path) -> str | list[str]:
    """Returns a file's path, or the references of a list of frames."""
    if isinstance(value, list | tuple) and value:
        return [to_image_reference(frame, folder) for frame in value]
    try:
        if not (path := to_image_reference(value, folder)).startswith(DATA_URL_PREFIX):
            return path
    except BadRowError as error:
        raise BadRowError(
            "a video is not the path of a file, and no URL is fetched; give a path, or a list of frames"
        ) from error
    raise BadRowError("a video is given by its bytes; give a path, or a list of frames")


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
