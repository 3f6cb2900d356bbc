"""Defines the one form that every row takes, whichever file and format it came from."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

Message = dict[str, Any]
"""A message in OpenAI's form, with `role` and `content`.

An assistant's may have `reasoning_content`, `tool_calls` (and then null content) and a `weight` other than 1; a tool's
may have `tool_call_id` and `name`.
"""
Tool = dict[str, Any]
IMAGE_PLACEHOLDER, VIDEO_PLACEHOLDER = "<image>", "<video>"
VIDEO_PREFIX = "video:"
EXTRA_KEYS = ("box", "episode", "step", "label", "margin")
SIDE_KEYS = ("messages", "images", "videos")


@dataclass(frozen=True)
class Conversation:
    """A conversation is one row of data: chat messages with their tools and images, or plain text."""

    messages: tuple[Message, ...]
    origin: str
    """Where an error should point: "train.jsonl, line 7"."""
    tools: Sequence[Tool] = ()
    text: str | None = None
    """Plain text to continue pre-training on, in place of messages."""
    images: tuple[str, ...] = ()
    """References for `open_image`: one for each `<image>` in the messages, in order.

    A video is one of them, so that it is placed, counted and truncated as an image is.
    """
    extras: dict[str, Any] = field(default_factory=dict)
    """The row's `box`, `episode` and `step` for evaluation, its `label`, and a pair's `margin`."""
    columns: dict[str, Any] = field(default_factory=dict)
    """The values of the columns that a recipe asked to keep."""
    rejected: "Conversation | None" = None
    """In a preference pair, the conversation that this one is preferred to."""
    spare_columns: dict[str, Any] = field(default_factory=dict, compare=False)
    """Short values that nothing reads, such as an id. Like the origin, they are no part of `as_row`."""

    @classmethod
    def from_row(cls, row: dict[str, Any], origin: str) -> Self:
        """Builds a conversation from a dict that `as_row` made."""
        messages, images = tuple(row.get("messages", ())), tuple(row.get("images", ()))
        extras: dict[str, Any] = {key: row[key] for key in EXTRA_KEYS if key in row}
        rejected = {key: row[f"rejected_{key}"] for key in SIDE_KEYS if f"rejected_{key}" in row}
        conversation = cls(
            messages, origin, row.get("tools", ()), row.get("text"), images, extras, row.get("columns", {})
        )
        if rejected:
            conversation = replace(
                conversation, rejected=cls.from_row(rejected | {"tools": conversation.tools}, origin)
            )
        return conversation.with_videos(row["videos"]) if "videos" in row else conversation

    def with_videos(self, sources: Sequence[str | list[str]]) -> Self:
        """Returns the conversation with a video for each `<video>` in it, in their order among its images."""
        waiting = {IMAGE_PLACEHOLDER: iter(self.images), VIDEO_PLACEHOLDER: map(video_reference, sources)}
        references = []

        def take(mark: str) -> str:
            references.append(next(waiting[mark]))
            return IMAGE_PLACEHOLDER

        return replace(self, messages=_replace_marks(self.messages, "|".join(waiting), take), images=tuple(references))

    def as_row(self) -> dict[str, Any]:
        """Returns the conversation as a JSON-ready dict in OpenAI's form."""
        columns = {"columns": self.columns} if self.columns else {}
        if self.text is not None:
            return {"text": self.text, **self.extras, **columns}
        row: dict[str, Any] = {"messages": list(self.messages)} | ({"tools": self.tools} if self.tools else {})
        images = [reference for reference in self.images if not is_video(reference)]
        if videos := [video_source(reference) for reference in self.images if is_video(reference)]:
            marks = (VIDEO_PLACEHOLDER if is_video(reference) else IMAGE_PLACEHOLDER for reference in self.images)
            row |= {
                "messages": list(_replace_marks(self.messages, IMAGE_PLACEHOLDER, lambda _: next(marks))),
                "videos": videos,
            }
        row |= {"images": images} if images else {}
        rejected = self.rejected.as_row() if self.rejected else {}
        return row | {f"rejected_{key}": rejected[key] for key in SIDE_KEYS if key in rejected} | self.extras | columns

    @property
    def sides(self) -> list["Conversation"]:
        """This conversation alone, then any rejected one. Neither has the row's columns."""
        return [replace(self, rejected=None, columns={}), *filter(None, [self.rejected])]

    @property
    def all_images(self) -> tuple[str, ...]:
        """The images of both sides."""
        return self.images + (self.rejected.images if self.rejected else ())

    @property
    def system(self) -> str | None:
        """The system prompt, or None if there is none."""
        return self.messages[0]["content"] if self.messages and self.messages[0]["role"] == "system" else None

    @property
    def has_reasoning(self) -> bool:
        """Whether any assistant turn has reasoning."""
        turns = self.messages + (self.rejected.messages if self.rejected else ())
        return any(get_reasoning(message) for message in turns if message["role"] == "assistant")

    def with_default_system(self, system: str | None) -> Self:
        """Returns the conversation with this system prompt, unless it has its own or is plain text."""
        if not system or self.text is not None:
            return self
        added = ({"role": "system", "content": system},) if self.system is None else ()
        rejected = self.rejected and self.rejected.with_default_system(system)
        return replace(self, messages=(*added, *self.messages), rejected=rejected)


def count_image_placeholders(messages: Sequence[Message], mark: str = IMAGE_PLACEHOLDER) -> int:
    """Counts the `<image>` placeholders in the messages, or another mark."""
    return sum((message["content"] or "").count(mark) for message in messages)


def video_reference(source: str | list[str]) -> str:
    """Returns the reference for a video file's path, or for its frames' references."""
    return VIDEO_PREFIX + json.dumps(source)


def is_video(reference: str) -> bool:
    """Tells whether a reference is to a video."""
    return reference.startswith(VIDEO_PREFIX)


def video_source(reference: str) -> str | list[str]:
    """Returns what `video_reference` was given."""
    return json.loads(reference.removeprefix(VIDEO_PREFIX))


def stored_parts(reference: str) -> list[str]:
    """Returns the files or `data:` URLs behind a reference: one, or a video's frames."""
    source = video_source(reference) if is_video(reference) else reference
    return [source] if isinstance(source, str) else source


def _replace_marks(messages: Sequence[Message], pattern: str, function: Callable[[str], str]) -> tuple[Message, ...]:
    return tuple(
        message | {"content": re.sub(pattern, lambda mark: function(mark[0]), message["content"])}
        if message["content"]
        else message
        for message in messages
    )


def last_round_start(messages: Sequence[Message]) -> int:
    """Returns the index of the first message after the last question."""
    return max((index + 1 for index, message in enumerate(messages) if message["role"] == "user"), default=0)


def is_trained(message: Message) -> bool:
    """Tells whether a message is an assistant turn that gets labels."""
    return message["role"] == "assistant" and message.get("weight") != 0


def get_reasoning(message: Message) -> str:
    """Returns an assistant turn's reasoning, from `reasoning_content` or from its think tags."""
    thought, closed, _ = (message["content"] or "").partition("</think>")
    return (message.get("reasoning_content") or (thought.rpartition("<think>")[2] if closed else "")).strip()


def get_answer(message: Message) -> str:
    """Returns an assistant turn's text without the reasoning in think tags that `get_reasoning` finds."""
    return (message["content"] or "").split("</think>", 1)[-1]
