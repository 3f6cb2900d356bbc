"""Converts tool definitions and tool calls, as people write them, to OpenAI's form."""

import json
import re
from collections.abc import Mapping
from typing import Any

from ftswift.data.bad_rows import BadRowError
from ftswift.data.conversation import Tool
from ftswift.data.formats.values import is_blank, normalize_keys, to_json_value, to_structure, to_text

TOOL_KEYS = {"input_schema": "parameters"}
"""Anthropic's names, with OpenAI's."""


def parse_tools(value: Any) -> list[Tool]:
    """Parses a row's tool definitions."""
    return [_tool(item) for item in _objects(value, "the tool list")]


def parse_tool_calls(value: Any, what: str) -> list[dict[str, Any]]:
    """Parses a turn's tool calls. Their arguments become a JSON string."""
    return [_call(normalize_keys(item), what) for item in _objects(value, what)]


def split_calls_from_text(content: Any) -> tuple[str, Any]:
    """Returns the reasoning in think tags that may stand before a `function_call` turn's JSON, and its calls."""
    if not isinstance(content, str):
        return "", content
    thought = re.match(r"(\s*<think>.*?</think>\s*)?", content, re.DOTALL).group()  # type: ignore[union-attr]
    calls = content.removeprefix(thought)
    if calls.strip().startswith("<tool_call>"):
        return thought, [call for call in re.split("</?tool_call>", calls) if call.strip()]
    return thought, calls


def json_text(value: Any, what: str) -> str:
    """Serializes a parsed value as JSON."""
    return json.dumps(to_json_value(value, what), ensure_ascii=False)


def _objects(value: Any, what: str) -> list[Mapping[str, Any]]:
    if is_blank(value):
        return []
    value = to_structure(value, what)
    objects = [to_structure(item, what) for item in (value if isinstance(value, list | tuple) else [value])]
    if not all(isinstance(item, Mapping) for item in objects):
        raise BadRowError(f'{what} must be a list of objects, each with a "name"')
    return objects


def _tool(definition: Mapping[str, Any]) -> Tool:
    tool = to_json_value(definition, "the tool list")
    if not isinstance(tool.get("function"), dict):
        tool = {
            "type": "function",
            "function": {TOOL_KEYS.get(key, key): value for key, value in tool.items() if key != "type"},
        }
    if not isinstance(name := tool["function"].get("name"), str) or not name:
        raise BadRowError('a tool has no "name"; add it')
    return tool if "type" in tool else {"type": "function", **tool}


def _call(call: dict[str, Any], what: str) -> dict[str, Any]:
    function = normalize_keys(call["function"]) if isinstance(call.get("function"), Mapping) else call
    if not (name := to_text(function.get("name"), what)):
        raise BadRowError(f'{what} has no "name"; add the function\'s')
    arguments = function.get("arguments", function.get("parameters", function.get("input")))
    for _ in range(2):  # some exports encode them twice
        arguments = {} if is_blank(arguments) else to_structure(arguments, f'"arguments" in {what}')
    if not isinstance(arguments, Mapping):
        raise BadRowError(f'"arguments" in {what} must be a JSON object')
    call_id = to_text(call.get("id"), what)
    parsed = {"type": "function", "function": {"name": name, "arguments": json_text(arguments, what)}}
    return {"id": call_id, **parsed} if call_id else parsed
