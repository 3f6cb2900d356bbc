"""Parses a list of turns, in OpenAI's, ShareGPT's or ms-swift's format, into messages."""

import re
from collections.abc import Mapping
from typing import Any

from ftswift.data.bad_rows import BadRowError
from ftswift.data.conversation import Message
from ftswift.data.formats.attachments import IMAGE_KEYS, VIDEO_KEYS
from ftswift.data.formats.content import (
    PARTLY_TRAINED,
    as_parts,
    content_text,
    marked_weight,
    parse_answer,
    with_image_tags_taken,
)
from ftswift.data.formats.tools import json_text, parse_tool_calls, split_calls_from_text
from ftswift.data.formats.values import is_blank, normalize_keys, normalize_name, quoted, to_structure, to_text

TOOL_CALL_ROLE = "call"
ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bot", "model", "ai", "bing", "bard"], "assistant"),
    **dict.fromkeys(["tool", "function", "observation", "tool_response", "function_response", "ipython"], "tool"),
    **dict.fromkeys(["function_call", "tool_call"], TOOL_CALL_ROLE),
}
PAIR_KEYS = (("human", "assistant"), ("user", "assistant"), ("query", "response"), ("input", "output"))
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
# This changes what a row means, so dropping it like any other extra key would train the wrong thing.
AUDIO_KEYS = ("audios",)
TURNS_IN_CELL = re.compile(
    r"""(?=\s*(\[\s*)?\{\s*["'](role|from|content|value)["'])(?=.*["'](content|value|tool_calls)["']\s*:)"""
    rf""".*["'](role|from)["']\s*:\s*["']({"|".join(ROLES)})["']""",
    re.DOTALL | re.IGNORECASE,
)
"""A speaker tells turns from an answer that is JSON itself, such as `[{"value": 3}]`."""


def cell_as_turns(value: Any) -> Any:
    """Parses the turns that a table's cell holds as JSON, or as Python prints them. Any other text stays text."""
    is_text = isinstance(value, str) and not TURNS_IN_CELL.match(value)
    return value if is_text else to_structure(value, "a cell of turns")


def parse_turns(value: Any, key: str, images: list[Any] | None = None) -> list[Message]:
    """Parses the turns under a row's `key`.

    An image or video among a question's content parts becomes a placeholder in the text, and is appended to `images`.
    """
    turns = to_structure(value, f'"{key}"')
    if not isinstance(turns, list | tuple):
        raise BadRowError(f'"{key}" must be a list of turns, such as {{"role": "user", "content": "..."}}')
    messages: list[Message] = []
    for number, turn in enumerate(turns, start=1):
        what = f"message {number}" if key != "history" else f"turn {number} of the history"
        if isinstance(turn, list | tuple) and len(turn) == 2 and not _is_role(turn[0]):
            messages += parse_exchange(turn[0], turn[1], what, images)
        elif isinstance(turn, Mapping):
            _add_turn(messages, normalize_keys(turn), what, images)
        else:
            raise BadRowError(f'{what} must be an object with "role" and "content", or a question and its answer')
    for message in messages:
        if message["role"] == "assistant" and message["content"] is None and "tool_calls" not in message:
            raise BadRowError(f"{message['empty']} is an empty answer; fill it in or remove the row")
        message.pop("empty", None)
    return messages


def parse_exchange(question: Any, answer: Any, what: str, images: list[Any] | None = None) -> list[Message]:
    """Returns the user and assistant messages of one question and its answer."""
    question = with_image_tags_taken(question, images) if isinstance(question, str) else question
    return [parse_nonempty_turn("user", question, what), parse_nonempty_turn("assistant", answer, what)]


def parse_nonempty_turn(role: str, value: Any, what: str) -> Message:
    """Returns a user or assistant message, and raises if its text is empty."""
    part = "question" if role == "user" else "answer"
    if not (content := to_text(value, f"the {part} in {what}")).strip():
        raise BadRowError(f"{what} has an empty {part}; fill it in or remove the row")
    return {"role": role, "content": content}


def reject_audio(mapping: Mapping[str, Any]) -> None:
    """Raises if a row or turn has audio."""
    for key in AUDIO_KEYS:
        if key in mapping and not is_blank(mapping[key]):
            raise BadRowError(
                f"the row has {key!r}, which this version does not read; it reads text, images and videos"
            )


def _is_role(value: Any) -> bool:
    """Recognizes `["user", "Hi"]`: one turn in a form that we do not read, not a question and its answer."""
    return isinstance(value, str) and value in ("system", "user", "human", "assistant", "gpt")


def _add_turn(messages: list[Message], turn: dict[str, Any], what: str, images: list[Any] | None) -> None:
    reject_audio(turn)
    for key in (*IMAGE_KEYS, *VIDEO_KEYS):
        if key in turn and not is_blank(turn[key]):
            raise BadRowError(f'{what} has {key!r}; list them in the row\'s "{key.rstrip("s")}s", or as content parts')
    if "role" not in turn and "from" not in turn:
        keys = next((keys for keys in PAIR_KEYS if keys[0] in turn), None)
        if keys is None:
            raise BadRowError(f'{what} must be an object with "role" and "content"')
        if system := to_text(turn.get("system"), what):
            messages.append({"role": "system", "content": system})
        messages += parse_exchange(turn[keys[0]], turn.get(keys[1]), what, images)
        return
    given_role, content = turn.get("role", turn.get("from")), turn.get("content", turn.get("value"))
    role = ROLES.get(normalize_name(given_role))
    if role is None:
        raise BadRowError(f"{what} has the unknown role {quoted(given_role)}; use system, user, assistant or tool")
    if role == "assistant":
        _add_answer(messages, _assistant_message(turn, content, what), what)
    elif role == TOOL_CALL_ROLE:
        text, calls = split_calls_from_text(content)
        _add_answer(messages, _assistant_message(turn | {"tool_calls": calls}, text, what), what)
    elif role == "tool":
        _add_tool_reply(messages, turn, content, what)
    elif role == "user" and content is None:
        raise BadRowError(f'{what} has no "content"; add the question')
    elif role == "user" and (replies := [part for part in as_parts(content) if part.get("type") == "tool_result"]):
        for reply in replies:
            _add_tool_reply(messages, {"tool_call_id": reply.get("tool_use_id")}, reply.get("content"), what)
        if rest := [part for part in as_parts(content) if part not in replies]:
            messages.append({"role": role, "content": content_text(rest, what, images)})
    elif (text := content_text(content, what, images)) or role == "user":
        messages.append({"role": role, "content": text})


def _assistant_message(turn: dict[str, Any], content: Any, what: str) -> Message:
    answer, in_call = parse_answer(content, what), f"the tool call in {what}"
    # An empty answer may still get text or tool calls from the next turn.
    message: Message = {
        "role": "assistant",
        **({"content": answer.text} if answer.text.strip() else {"content": None, "empty": what}),
    }
    if reasoning := next(filter(None, map(turn.get, REASONING_KEYS)), answer.reasoning):
        message["reasoning_content"] = content_text(reasoning, what)
    if calls := parse_tool_calls(turn.get("tool_calls") or turn.get("function_call") or answer.calls, in_call):
        message["tool_calls"] = calls
    if (weight := marked_weight(turn, what) * answer.weight) != 1:
        message["weight"] = weight or 0  # not 0.0, which would change the row's hash
    return message


def _add_answer(messages: list[Message], message: Message, what: str) -> None:
    """Joins an assistant's consecutive messages into one turn, as ms-swift does. Text never follows a call in one."""
    earlier = messages[-1] if messages else {}
    if earlier.get("role") != "assistant" or ("tool_calls" in earlier and message["content"]):
        messages.append(message)
        return
    if earlier.get("weight") != message.get("weight") and message["content"] and earlier["content"]:
        raise BadRowError(PARTLY_TRAINED.format(f"the answer that ends with {what}"))
    messages[-1] = earlier | message
    for key in ("content", "reasoning_content", "tool_calls"):
        if earlier.get(key):
            messages[-1][key] = earlier[key] + message[key] if message.get(key) else earlier[key]


def _add_tool_reply(messages: list[Message], turn: dict[str, Any], content: Any, what: str) -> None:
    if not messages or messages[-1]["role"] not in ("assistant", "tool"):
        raise BadRowError(f"{what} is a tool's reply that follows no call; add the assistant's call")
    is_json = isinstance(content, Mapping) or (isinstance(content, list) and not (content and _are_text_parts(content)))
    message = {"role": "tool", "content": json_text(content, what) if is_json else content_text(content, what)}
    messages.append(message | {key: to_text(turn[key], what) for key in ("tool_call_id", "name") if turn.get(key)})


def _are_text_parts(content: list[Any]) -> bool:
    return all(
        "type" in part and ("text" in part or (part["type"] == "text" and "value" in part))
        for part in as_parts(content)
    )
