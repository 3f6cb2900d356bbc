"""One row of data, whatever file it came from."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

Message = dict[str, str]
"""`role` and `content`; an assistant's may also have `reasoning_content`."""


@dataclass(frozen=True)
class Conversation:
    messages: tuple[Message, ...]
    origin: str
    """Where an error should point: "train.jsonl, line 7"."""

    @property
    def system(self) -> str | None:
        return self.messages[0]["content"] if self.messages[0]["role"] == "system" else None

    def with_default_system(self, system: str | None) -> Self:
        if not system or self.system is not None:
            return self
        return replace(self, messages=({"role": "system", "content": system}, *self.messages))


def shared_system(conversations: Sequence[Conversation]) -> str | None:
    systems = {conversation.system for conversation in conversations}
    return systems.pop() if len(systems) == 1 else None


def reasoning_of(message: Message) -> str:
    """What an assistant thought before it answered, from its own field or from think tags."""
    thought, closed, _ = message["content"].partition("</think>")
    return (message.get("reasoning_content") or (thought.rpartition("<think>")[2] if closed else "")).strip()
