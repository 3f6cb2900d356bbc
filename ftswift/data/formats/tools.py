"""Tool definitions and calls, from the ways that people write them to OpenAI's form."""

import json
from collections.abc import Mapping
from typing import Any

from ftswift.data.bad_rows import BadRowError
from ftswift.data.conversation import Tool
from ftswift.data.formats.values import folded_keys, is_blank, plain_json, structure_of, text_of


def read_tools(value: Any) -> list[Tool]:
    return [_tool(item) for item in _objects(value, "the tool list")]


def read_calls(value: Any, what: str) -> list[dict[str, Any]]:
    return [_call(folded_keys(item), what) for item in _objects(value, what)]


def json_text(value: Any, what: str) -> str:
    return json.dumps(plain_json(value, what), ensure_ascii=False)


def _objects(value: Any, what: str) -> list[Mapping[str, Any]]:
    if is_blank(value):
        return []
    value = structure_of(value, what)
    objects = [structure_of(item, what) for item in (value if isinstance(value, list | tuple) else [value])]
    if not all(isinstance(item, Mapping) for item in objects):
        raise BadRowError(f'{what} must be a list of objects, each with a "name"')
    return objects


def _tool(given: Mapping[str, Any]) -> Tool:
    tool = plain_json(given, "the tool list")
    if not isinstance(tool.get("function"), dict):
        tool = {"type": "function", "function": {key: value for key, value in tool.items() if key != "type"}}
    if not isinstance(name := tool["function"].get("name"), str) or not name:
        raise BadRowError('a tool has no "name"; add it')
    return tool if "type" in tool else {"type": "function", **tool}


def _call(call: dict[str, Any], what: str) -> dict[str, Any]:
    function = folded_keys(call["function"]) if isinstance(call.get("function"), Mapping) else call
    if not (name := text_of(function.get("name"), what)):
        raise BadRowError(f'{what} has no "name"; add the function\'s')
    arguments = function.get("arguments", function.get("parameters"))
    for _ in range(2):  # some exports encode them twice
        arguments = {} if is_blank(arguments) else structure_of(arguments, f'"arguments" in {what}')
    if not isinstance(arguments, Mapping):
        raise BadRowError(f'"arguments" in {what} must be a JSON object')
    identity = text_of(call.get("id"), what)
    read = {"type": "function", "function": {"name": name, "arguments": json_text(arguments, what)}}
    return {"id": identity, **read} if identity else read
