"""Parses a list of turns, in OpenAI's, ShareGPT's or ms-swift's format, into messages."""

from collections.abc import Mapping
from typing import Any

from ftswift.data.bad_rows import BadRowError
from ftswift.data.conversation import IMAGE_PLACEHOLDER, VIDEO_PLACEHOLDER, Message
from ftswift.data.formats.attachments import IMAGE_KEYS, VIDEO_KEYS, VideoPart
from ftswift.data.formats.tools import json_text, parse_tool_calls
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
IMAGE_PARTS = ("image", "image_url", "input_image")
VIDEO_PARTS = ("video", "video_url")
WEIGHTS = {"": 1, "1": 1, "1.0": 1, "true": 1, "0": 0, "0.0": 0, "false": 0}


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
            messages += parse_exchange(turn[0], turn[1], what)
        elif isinstance(turn, Mapping):
            _add_turn(messages, normalize_keys(turn), what, images)
        else:
            raise BadRowError(f'{what} must be an object with "role" and "content", or a question and its answer')
    for message in messages:
        if message["role"] == "assistant" and message["content"] is None and "tool_calls" not in message:
            raise BadRowError(f"{message['empty']} is an empty answer; fill it in or remove the row")
        message.pop("empty", None)
    return messages


def parse_exchange(question: Any, answer: Any, what: str) -> list[Message]:
    """Returns the user and assistant messages of one question and its answer."""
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
        messages += parse_exchange(turn[keys[0]], turn.get(keys[1]), what)
        return
    given_role, content = turn.get("role", turn.get("from")), turn.get("content", turn.get("value"))
    role = ROLES.get(normalize_name(given_role))
    if role is None:
        raise BadRowError(f"{what} has the unknown role {quoted(given_role)}; use system, user, assistant or tool")
    if role == "assistant":
        messages.append(_assistant_message(turn, content, what))
    elif role == TOOL_CALL_ROLE:
        _add_calls(messages, turn, content, what)
    elif role == "tool":
        if not messages or messages[-1]["role"] not in ("assistant", "tool"):
            raise BadRowError(f"{what} is a tool's reply that follows no call; add the assistant's call")
        messages.append(_tool_message(turn, content, what))
    elif role == "user" and content is None:
        raise BadRowError(f'{what} has no "content"; add the question')
    elif (text := _content_text(content, what, images)) or role == "user":
        messages.append({"role": role, "content": text})


def _assistant_message(turn: dict[str, Any], content: Any, what: str) -> Message:
    text = _content_text(content, what)
    # An empty answer may still get tool calls from the next turn.
    message: Message = {
        "role": "assistant",
        **({"content": text} if text.strip() else {"content": None, "empty": what}),
    }
    if reasoning := next(filter(None, map(turn.get, REASONING_KEYS)), None):
        message["reasoning_content"] = _content_text(reasoning, what)
    if calls := parse_tool_calls(turn.get("tool_calls") or turn.get("function_call"), f"the tool call in {what}"):
        message["tool_calls"] = calls
    if "weight" in turn or "loss" in turn:
        weights = [
            WEIGHTS.get(normalize_name(to_text(turn.get(key), f"the weight of {what}"))) for key in ("weight", "loss")
        ]
        if None in weights:
            raise BadRowError(f"{what} has a weight that is neither 0 nor 1; a turn is trained on or it is not")
        if 0 in weights:
            message["weight"] = 0
    return message


def _add_calls(messages: list[Message], turn: dict[str, Any], content: Any, what: str) -> None:
    """Merges tool calls that follow an assistant's text, or one another, into one turn."""
    message = _assistant_message(turn | {"tool_calls": content}, None, what)
    if "tool_calls" in message and messages and messages[-1]["role"] == "assistant":
        earlier = messages.pop()
        message = message | earlier | {"tool_calls": [*earlier.get("tool_calls", ()), *message["tool_calls"]]}
    messages.append(message)


def _tool_message(turn: dict[str, Any], content: Any, what: str) -> Message:
    is_json = isinstance(content, Mapping) or (isinstance(content, list) and not (content and _are_text_parts(content)))
    message = {"role": "tool", "content": json_text(content, what) if is_json else _content_text(content, what)}
    return message | {key: to_text(turn[key], what) for key in ("tool_call_id", "name") if turn.get(key)}


def _are_text_parts(content: list[Any]) -> bool:
    return all(isinstance(part, Mapping) and "type" in part and "text" in part for part in content)


def _content_text(content: Any, what: str, images: list[Any] | None = None) -> str:
    if not isinstance(content, list | tuple):
        return to_text(content, f"the content of {what}")
    pieces = []
    for given in content:
        part = normalize_keys(given) if isinstance(given, Mapping) else {}
        if images is not None and part.get("type") in IMAGE_PARTS:
            # A part that names no image stands for the next one in the row's "images".
            images += [part[key] for key in ("image_url", "image", "url", "path", "base64") if part.get(key)][:1]
            part = {"text": IMAGE_PLACEHOLDER}
        elif images is not None and part.get("type") in VIDEO_PARTS:
            images.append(VideoPart(next(filter(None, map(part.get, ("video_url", "video", "url", "path"))), None)))
            part = {"text": VIDEO_PLACEHOLDER}
        if part.get("text") is None:
            kind = f"a part of type {quoted(part['type'])}" if "type" in part else "a part that is not text"
            raise BadRowError(
                f"{what} has {kind}, which is not read; answers take text, and questions images and videos too"
            )
        pieces.append(to_text(part["text"], what))
    return "".join(pieces)
