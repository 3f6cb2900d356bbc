"""Parses a turn's content, which is text or a list of parts, as OpenAI, Anthropic or LLaMA-Factory write them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ftswift.data.bad_rows import BadRowError
from ftswift.data.conversation import IMAGE_PLACEHOLDER, VIDEO_PLACEHOLDER
from ftswift.data.formats.attachments import VideoPart
from ftswift.data.formats.values import is_blank, normalize_keys, normalize_name, quoted, to_text

IMAGE_PARTS = ("image", "image_url", "input_image")
VIDEO_PARTS = ("video", "video_url")
TEXT_PARTS = ("text", "input_text", "output_text")
CALL_PARTS = ("tool_use", "tool_call")
REASONING_PARTS = ("thinking", "reasoning")
WEIGHT_KEYS = ("weight", "loss", "loss_scale", "loss_weight", "train", "training")
# Only around a file's name or bytes: a question about HTML may have the tag too.
IMAGE_TAG = re.compile(r"<img>\s*([^<>\n]+\.(?:png|jpe?g|webp|gif|bmp|tiff?|ppm)|data:image/[^<>\s]+)\s*</img>", re.I)
PARTLY_TRAINED = (
    "only a part of {} is marked to train on, or its parts differ in weight, and a turn has one weight; remove the "
    "marks, or the part that should not be learnt"
)
MAX_WEIGHT = 1e6


@dataclass
class Answer:
    """What an assistant's content holds."""

    text: str = ""
    reasoning: str = ""
    calls: list[Any] = field(default_factory=list)
    weight: float = 1


def parse_answer(content: Any, what: str) -> Answer:
    """Splits an assistant's content into its text, reasoning and calls."""
    if not isinstance(content, list | tuple):
        return Answer(content_text(content, what))
    parts = as_parts(content)
    if len(weights := {marked_weight(part, what) for part in parts}) > 1:
        raise BadRowError(PARTLY_TRAINED.format(what))
    thoughts = [part for part in parts if part.get("type") in REASONING_PARTS]
    return Answer(
        content_text([part for part in parts if part.get("type") not in (*CALL_PARTS, *REASONING_PARTS)], what),
        "".join(to_text(_first(part, "thinking", "text", "value"), what) for part in thoughts),
        [part.get("value", part) for part in parts if part.get("type") in CALL_PARTS],
        min(weights, default=1),
    )


def content_text(content: Any, what: str, media: list[Any] | None = None) -> str:
    """Returns the content as text. Given `media`, an image or video is appended to it, and leaves a placeholder."""
    if not isinstance(content, list | tuple):
        return with_image_tags_taken(to_text(content, f"the content of {what}"), media)
    return "".join(_part_text(part, what, media) for part in as_parts(content))


def with_image_tags_taken(text: str, media: list[Any] | None) -> str:
    """Moves the path of each `<img>path</img>`, as Qwen-VL's data has them, to `media`."""
    if media is None or "</" not in text:
        return text
    media += IMAGE_TAG.findall(text)
    return IMAGE_TAG.sub(IMAGE_PLACEHOLDER, text)


def as_parts(content: Any) -> list[dict[str, Any]]:
    """Returns the parts of a content that is a list, with normalized keys."""
    given = content if isinstance(content, list | tuple) else ()
    return [normalize_keys(part) if isinstance(part, Mapping) else {} for part in given]


def marked_weight(marked: Mapping[str, Any], what: str) -> float:
    """Reads the weight of a turn or a part, under any tool's name for it. Without one it is 1."""
    if not is_blank(marked.get("train_detail")):
        raise BadRowError(PARTLY_TRAINED.format(what))
    weights = {_read_weight(marked[key], f"the {key} of {what}") for key in marked.keys() & WEIGHT_KEYS} - {1}
    if 0 in weights or normalize_name(marked.get("masked")) == "true":
        return 0
    if len(weights) > 1:
        raise BadRowError(f"{what} has two different weights; keep one")
    return min(weights, default=1)


def _read_weight(value: Any, what: str) -> float:
    text = normalize_name(to_text(value, what))
    text = {"": "1", "true": "1", "false": "0"}.get(text, text)
    if not re.fullmatch(r"(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", text) or float(text) > MAX_WEIGHT:
        raise BadRowError(f"{what} is {quoted(text)}; a weight is true, false or a number from 0 to {MAX_WEIGHT:,.0f}")
    return float(text)


def _part_text(part: dict[str, Any], what: str, media: list[Any] | None) -> str:
    kind = part.get("type")
    if media is not None and kind in IMAGE_PARTS:
        # A part that names no image stands for the next one in the row's "images".
        source = part["source"] if isinstance(part.get("source"), Mapping) else {}
        media += filter(None, [_first(part | source, "image_url", "image", "url", "path", "base64", "data", "value")])
        return IMAGE_PLACEHOLDER
    if media is not None and kind in VIDEO_PARTS:
        media.append(VideoPart(_first(part, "video_url", "video", "url", "path", "value")))
        return VIDEO_PLACEHOLDER
    if (text := part.get("text", part.get("value") if kind in TEXT_PARTS else None)) is None:
        name = f"a part of type {quoted(kind)}" if "type" in part else "a part that is not text"
        raise BadRowError(
            f"{what} has {name}, which is not read; answers take text, and questions images and videos too"
        )
    return with_image_tags_taken(to_text(text, what), media)


def _first(part: Mapping[str, Any], *keys: str) -> Any:
    return next(filter(None, map(part.get, keys)), None)
