"""Adapts tools and tool calls to the form that a chat template accepts.

Templates differ, so each is tried on a sample.
"""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Self

import xxhash

from ftswift.data.conversation import Message, Tool

SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")
SAMPLE_NAME, SAMPLE_ARGUMENT, SAMPLE_REPLY = "ftswift7tool", "ftswift7argument", "ftswift7reply"
SAMPLE_TOOLS: list[Tool] = [{"type": "function", "function": {"name": SAMPLE_NAME}}]
SAMPLE_CALL: list[Message] = [
    {"role": "user", "content": "?"},
    {
        "role": "assistant",
        "content": None,
        "tool_calls": [
            {"type": "function", "function": {"name": SAMPLE_NAME, "arguments": json.dumps({"a": SAMPLE_ARGUMENT})}}
        ],
    },
    {"role": "tool", "content": SAMPLE_REPLY},
    {"role": "assistant", "content": "!"},
]


@dataclass(frozen=True)
class ToolDialect:
    """A dialect lists what one template demands of tools and tool calls."""

    arguments_as_text: bool = False
    needs_ids: bool = False
    """Whether calls need ids of nine letters and digits, as in Mistral's templates."""
    needs_full_schema: bool = False
    """Whether each tool needs a description and parameters, even empty ones."""
    null_content: bool = False
    """Whether a call without text has null content, since the template takes an empty string for text."""

    @classmethod
    def detect(cls, render_sample: Callable[[Self], str]) -> Self:
        """Finds the dialect that changes least, among those in which `render_sample` shows `SAMPLE_CALL`."""
        for choices in sorted(product([False, True], repeat=3), key=sum):
            dialect = cls(*choices)
            with_null = replace(dialect, null_content=True)
            empty, null = (render_sample(each).partition(SAMPLE_ARGUMENT) for each in (dialect, with_null))
            # Null may spare the call an empty text part, but must not cost it its end.
            prefers_null = not empty[1] or (len(null[0]) < len(empty[0]) and null[2] == empty[2])
            before, argument, _ = null if prefers_null else empty
            # A template that prints an object where it expects text writes Python, not JSON.
            if argument and "{'a':" not in before:
                return with_null if prefers_null else dialect
        return cls()

    def tools(self, tools: Sequence[Tool]) -> list[Tool]:
        """Returns the tool definitions in this dialect."""
        if not self.needs_full_schema:
            return list(tools)
        empty = {"description": "", "parameters": {"type": "object", "properties": {}}}
        return [tool | {"function": tool["function"] | (empty | tool["function"])} for tool in tools]

    def messages(self, messages: Sequence[Message]) -> list[Message]:
        """Returns the messages with their tool calls and replies in this dialect."""
        prepared, unanswered = [], []
        for turn, message in enumerate(messages):
            if "tool_calls" in message:
                calls = [self._call(call, f"{turn}.{index}") for index, call in enumerate(message["tool_calls"])]
                content = message["content"] or (None if self.null_content else "")
                message = message | {"content": content, "tool_calls": calls}
                unanswered = [call.get("id") for call in reversed(calls)]
            elif self.needs_ids and message["role"] == "tool":
                next_call = unanswered.pop() if unanswered else None
                message = message | {"tool_call_id": _short_id(message.get("tool_call_id") or next_call or str(turn))}
            prepared.append(message)
        return prepared

    def _call(self, call: Message, fallback_id: str) -> Message:
        if not self.arguments_as_text:  # most templates encode them, and would encode text a second time
            call = call | {"function": call["function"] | {"arguments": json.loads(call["function"]["arguments"])}}
        return call | {"id": _short_id(call.get("id") or fallback_id)} if self.needs_ids else call


def _short_id(call_id: str) -> str:
    return call_id if SHORT_ID.fullmatch(call_id) else xxhash.xxh3_64_hexdigest(call_id.encode())[:9]
