"""Turns what a Python caller asks, a question or a list of messages, into a conversation."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ftswift.data.bad_rows import BadRowError
from ftswift.data.conversation import Conversation, Message, Tool
from ftswift.data.formats.attachments import add_attachments
from ftswift.data.formats.messages import parse_turns
from ftswift.data.formats.tools import parse_tools
from ftswift.utils.errors import InputError

Prompt = str | Sequence[Message] | Conversation


def to_conversation(prompt: Prompt, tools: Sequence[Tool] = ()) -> Conversation:
    """Reads messages as a data file's are read, so an image may be a path."""
    try:
        conversation = prompt if isinstance(prompt, Conversation) else _read(prompt)
        return replace(conversation, tools=parse_tools(tools)) if tools else conversation
    except BadRowError as error:
        raise InputError(f"The prompt: {error}.") from error


def _read(prompt: str | Sequence[Message]) -> Conversation:
    if isinstance(prompt, str):
        return Conversation(({"role": "user", "content": prompt},), "The prompt")
    media: list[Any] = []
    messages = parse_turns(prompt, "messages", media)
    if not messages or messages[-1]["role"] not in ("user", "tool"):
        raise BadRowError("its last message must be the user's or a tool's")
    return add_attachments(Conversation(tuple(messages), "The prompt"), {}, media, Path.cwd())
