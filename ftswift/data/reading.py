"""JSONL files of `{"messages": [...]}` rows."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ftswift.data.conversation import Conversation, Message
from ftswift.errors import InputError
from ftswift.textfile import read_text

ROLES = ("system", "user", "assistant")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
EXAMPLE_ROW = '{"messages": [{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]}'
# These change what a row means, so dropping them like any other extra key would train the wrong thing.
UNREAD_KEYS = (
    "tools",
    "tool_calls",
    "function_call",
    "images",
    "image",
    "videos",
    "audios",
    "rejected_response",
)


class _BadRowError(Exception):
    pass


def read_conversations(path: Path, *, need_answers: bool = True) -> list[Conversation]:
    conversations, faults = [], []
    # Not splitlines(): it also breaks at U+2028, which JSON allows inside a string.
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        if not line.strip():
            continue
        origin = f"{path}, line {number}"
        try:
            conversations.append(Conversation(_messages(_parse(line), need_answers), origin))
        except _BadRowError as fault:
            faults.append(f"{origin}: {fault}.")
    if faults:
        raise InputError(faults[0] + (f" Other bad lines: {len(faults) - 1}." if len(faults) > 1 else ""))
    if not conversations:
        raise InputError(f"{path} is empty: it has no rows. Each line should look like {EXAMPLE_ROW}.")
    return conversations


def conversation_lines(conversations: Iterable[Conversation]) -> Iterable[str]:
    return (json.dumps({"messages": row.messages}, ensure_ascii=False) for row in conversations)


def _parse(line: str) -> Any:
    try:
        # Numbers stay as written: an answer of 2.50 is the text "2.50".
        return json.loads(line.strip().lstrip("\ufeff"), object_pairs_hook=_fold_keys, parse_int=str, parse_float=str)
    except json.JSONDecodeError as error:
        raise _BadRowError(
            f"not valid JSON ({error.msg}, column {error.colno}); write one whole JSON object on each line"
        ) from error
    except RecursionError as error:
        raise _BadRowError("the JSON is nested too deeply to be a conversation") from error


def _fold_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    folded: dict[str, Any] = {}
    for key, value in pairs:
        if (name := key.strip().lower()) in folded:
            raise _BadRowError(f"the key {name!r} is given twice; keep one")
        folded[name] = value
    return folded


def _messages(row: Any, need_answers: bool) -> tuple[Message, ...]:
    if not isinstance(row, dict) or not isinstance(row.get("messages"), list):
        raise _BadRowError(f'the row has no "messages" list; each line should look like {EXAMPLE_ROW}')
    _refuse_unread_keys(row)
    messages = [_message(turn, number) for number, turn in enumerate(row["messages"], start=1)]
    messages = [message for message in messages if message["role"] != "system" or message["content"]]
    roles = [message["role"] for message in messages]
    if isinstance(row.get("system"), str) and row["system"] and "system" not in roles:
        messages.insert(0, {"role": "system", "content": row["system"]})
    if need_answers and "assistant" not in roles:
        raise _BadRowError("the row has no assistant turn, so there is nothing to learn; add the answer")
    if not set(roles) - {"assistant"}:
        raise _BadRowError("the row has no user turn; add the question")
    return tuple(messages)


def _message(turn: Any, number: int) -> Message:
    if not isinstance(turn, dict) or "role" not in turn:
        raise _BadRowError(f'message {number} must be an object with "role" and "content"')
    _refuse_unread_keys(turn)
    role = str(turn["role"]).strip().lower()
    if role not in ROLES:
        raise _BadRowError(f"message {number} has the unknown role {turn['role']!r}; use {', '.join(ROLES)}")
    if any(turn.get(key) not in (None, True, "1", "1.0") for key in ("weight", "loss")):
        raise _BadRowError(f"message {number} has its own weight, which this version does not read; remove it")
    message = {"role": role, "content": _text(turn.get("content") or "", number)}
    if role == "user" and turn.get("content") is None:
        raise _BadRowError(f'message {number} has no "content"; add the question')
    if role == "assistant":
        if not message["content"].strip():
            raise _BadRowError(f"message {number} is an empty answer; fill it in or remove the row")
        if reasoning := next(filter(None, map(turn.get, REASONING_KEYS)), None):
            message["reasoning_content"] = _text(reasoning, number)
    return message


def _text(content: Any, number: int) -> str:
    if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise _BadRowError(f"the content of message {number} is not text; write it as a JSON string")
    try:
        content.encode()
    except UnicodeEncodeError as error:
        raise _BadRowError(f"message {number} holds half of a surrogate pair (a cut emoji?); remove it") from error
    return content


def _refuse_unread_keys(mapping: dict[str, Any]) -> None:
    for key in UNREAD_KEYS:
        if mapping.get(key):
            raise _BadRowError(f"the row has {key!r}, which this version does not read; it trains on text alone")
