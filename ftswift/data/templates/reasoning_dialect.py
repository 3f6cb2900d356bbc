"""Moves a turn's reasoning to where a chat template reads it. Templates differ, so each is tried on a sample."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Self

from ftswift.data.conversation import Message, get_answer, get_reasoning
from ftswift.data.templates.tool_dialect import SAMPLE_CALL

KEYS = ("reasoning_content", "thinking", "reasoning")
SAMPLE_THOUGHT, SAMPLE_ANSWER = "ftswift7thought", "ftswift7answer"


@dataclass(frozen=True)
class ReasoningDialect:
    """A dialect says where one template looks for reasoning."""

    key: str = KEYS[0]
    moves_tags: bool = False
    """Whether the template would print think tags as a part of the answer, beside its own marks for reasoning."""
    only_before_calls: bool = False
    """Whether the template shows reasoning only in a turn that calls a tool."""

    @classmethod
    def detect(cls, render_turn: Callable[[Message], str]) -> Self:
        """Finds the dialect of the template that renders a conversation's last turn with `render_turn`."""
        answer = {"role": "assistant", "content": SAMPLE_ANSWER}
        for turn, key in product((answer, SAMPLE_CALL[1]), KEYS):
            if SAMPLE_THOUGHT in (from_key := render_turn(turn | {key: SAMPLE_THOUGHT})):
                tagged = f"<think>\n{SAMPLE_THOUGHT}\n</think>\n\n{turn['content'] or ''}"
                from_tags = render_turn(turn | {"content": tagged})
                return cls(key, "".join(from_tags.split()) != "".join(from_key.split()), turn is not answer)
        return cls()

    def messages(self, messages: Sequence[Message]) -> list[Message]:
        """Returns the messages with their reasoning in this dialect."""
        return [self._turn(message) if message["role"] == "assistant" else message for message in messages]

    def _turn(self, message: Message) -> Message:
        if thought := message.get("reasoning_content"):
            return message | {self.key: thought}
        if not (self.moves_tags and "</think>" in (message["content"] or "")):
            return message
        thought = get_reasoning(message)
        return message | {"content": get_answer(message).lstrip()} | ({self.key: thought} if thought else {})
