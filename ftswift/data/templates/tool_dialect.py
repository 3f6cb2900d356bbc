"""Tool calls in the form that a chat template takes them. Templates disagree, so each is asked with a sample."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import xxhash

from ftswift.data.conversation import Message, Tool

SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")
SAMPLE_NAME, SAMPLE_REPLY = "ftswift7tool", "ftswift7reply"
SAMPLE_TOOLS: list[Tool] = [{"type": "function", "function": {"name": SAMPLE_NAME}}]
SAMPLE_CALL: list[Message] = [
    {"role": "user", "content": "?"},
    {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"type": "function", "function": {"name": SAMPLE_NAME, "arguments": '{"a": 1}'}}],
    },
    {"role": "tool", "content": SAMPLE_REPLY},
    {"role": "assistant", "content": "!"},
]


@dataclass(frozen=True)
class ToolDialect:
    arguments_as_text: bool = False
    needs_ids: bool = False
    """Of nine letters and digits, as Mistral's templates demand."""
    needs_whole_tools: bool = False
    """With a description and parameters, even empty ones."""

    @classmethod
    def candidates(cls) -> list["ToolDialect"]:
        """Those that change least come first."""
        return [cls(*choices) for choices in sorted(product([False, True], repeat=3), key=sum)]

    def tools(self, tools: Sequence[Tool]) -> list[Tool]:
        if not self.needs_whole_tools:
            return list(tools)
        empty = {"description": "", "parameters": {"type": "object", "properties": {}}}
        return [tool | {"function": tool["function"] | (empty | tool["function"])} for tool in tools]

    def messages(self, messages: Sequence[Message]) -> list[Message]:
        prepared, unanswered = [], []
        for turn, message in enumerate(messages):
            if "tool_calls" in message:
                calls = [self._call(call, f"{turn}.{index}") for index, call in enumerate(message["tool_calls"])]
                message = message | {"content": message["content"] or "", "tool_calls": calls}
                unanswered = [call.get("id") for call in reversed(calls)]
            elif self.needs_ids and message["role"] == "tool":
                next_call = unanswered.pop() if unanswered else None
                message = message | {"tool_call_id": _short(message.get("tool_call_id") or next_call or str(turn))}
            prepared.append(message)
        return prepared

    def _call(self, call: Message, place: str) -> Message:
        if not self.arguments_as_text:  # most templates encode them, and would encode text a second time
            call = call | {"function": call["function"] | {"arguments": json.loads(call["function"]["arguments"])}}
        return call | {"id": _short(call.get("id") or place)} if self.needs_ids else call


def _short(identity: str) -> str:
    return identity if SHORT_ID.fullmatch(identity) else xxhash.xxh3_64_hexdigest(identity.encode())[:9]
