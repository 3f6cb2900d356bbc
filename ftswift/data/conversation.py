"""One row of data, whatever file it came from."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

Message = dict[str, Any]
"""OpenAI's form: `role` and `content`. An assistant's may have `reasoning_content`, `tool_calls` (and then null
content) and a `weight` of 0; a tool's may have `tool_call_id` and `name`."""
Tool = dict[str, Any]
IMAGE_MARK = "<image>"


@dataclass(frozen=True)
class Conversation:
    messages: tuple[Message, ...]
    origin: str
    """Where an error should point: "train.jsonl, line 7"."""
    tools: Sequence[Tool] = ()
    text: str | None = None
    """Plain text to continue pre-training on, in place of messages."""
    images: tuple[str, ...] = ()
    """References for `open_image`: one for each `<image>` in the messages, in order."""
    extras: dict[str, Any] = field(default_factory=dict)
    """The row's `box`, `episode` and `step`. Evaluation reads them, and training does not."""
    columns: dict[str, Any] = field(default_factory=dict)
    """The values of the columns that a recipe asked to keep."""

    @classmethod
    def from_row(cls, row: dict[str, Any], origin: str) -> Self:
        messages, images = tuple(row.get("messages", ())), tuple(row.get("images", ()))
        extras: dict[str, Any] = {key: row[key] for key in ("box", "episode", "step") if key in row}
        return cls(messages, origin, row.get("tools", ()), row.get("text"), images, extras, row.get("columns", {}))

    def as_row(self) -> dict[str, Any]:
        columns = {"columns": self.columns} if self.columns else {}
        if self.text is not None:
            return {"text": self.text, **columns}
        row = {"messages": list(self.messages)} | ({"tools": self.tools} if self.tools else {})
        return row | ({"images": list(self.images)} if self.images else {}) | self.extras | columns

    @property
    def system(self) -> str | None:
        return self.messages[0]["content"] if self.messages and self.messages[0]["role"] == "system" else None

    @property
    def has_reasoning(self) -> bool:
        return any(reasoning_of(message) for message in self.messages if message["role"] == "assistant")

    def with_default_system(self, system: str | None) -> Self:
        if not system or self.system is not None or self.text is not None:
            return self
        return replace(self, messages=({"role": "system", "content": system}, *self.messages))


def count_marks(messages: Sequence[Message]) -> int:
    return sum((message["content"] or "").count(IMAGE_MARK) for message in messages)


def is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def reasoning_of(message: Message) -> str:
    """What an assistant thought before it answered, from its own field or from think tags."""
    thought, closed, _ = (message["content"] or "").partition("</think>")
    return (message.get("reasoning_content") or (thought.rpartition("<think>")[2] if closed else "")).strip()
