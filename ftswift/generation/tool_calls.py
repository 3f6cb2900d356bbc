"""Parses tool calls from the text that chat templates have models write."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

Call = tuple[str, dict[str, Any]]

NAME = re.compile(r"[\w.-]+")
TAGGED_CALL = re.compile(r"(?:<function=|<tool_call>\s*(?=[\w.-]+\s*<))([\w.-]+)(.*?)</(?:function|tool_call)>", re.S)
TAGGED_ARGUMENT = re.compile(
    r"(?:<parameter=|<arg_key>)([^<>]+)(?:>|</arg_key>\s*<arg_value>)\n?(.*?)\n?</(?:parameter|arg_value)>", re.S
)


def parse_calls(text: str, expected: Sequence[Call] = ()) -> list[Call]:
    """Parses calls written as tags, as JSON objects with a name, or as a name before a JSON object.

    Tags do not say whether `007` is a string, so there the `expected` calls decide.
    """
    string_arguments = {
        (name, key) for name, arguments in expected for key, value in arguments.items() if isinstance(value, str)
    }
    tagged = [
        (
            name,
            {
                key: value if (name, key) in string_arguments else _parse_value(value)
                for key, value in TAGGED_ARGUMENT.findall(body)
            },
        )
        for name, body in TAGGED_CALL.findall(text)
        if not body.lstrip(">").lstrip().startswith("{")
    ]
    if tagged:
        return tagged
    calls, known = [], {name for name, _ in expected}
    for before, value in _json_objects(text):
        function = value["function"] if isinstance(value.get("function"), dict) else value
        name = function.get("name", function.get("tool_name"))
        arguments = function.get("arguments", function.get("parameters"))
        arguments = _parse_value(arguments) if isinstance(arguments, str) else arguments
        if isinstance(name, str) and isinstance(arguments, dict):
            calls.append((name, arguments))
        else:
            names = [word.removeprefix("functions.") for word in NAME.findall(before)] or [""]
            calls.append((next((word for word in reversed(names) if word in known), names[-1]), value))
    return calls


def _json_objects(text: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields each outermost JSON object, with the text since the previous one."""
    decoder, end, start = json.JSONDecoder(), 0, text.find("{")
    while start >= 0:
        try:
            value, after = decoder.raw_decode(text, start)
        except (ValueError, RecursionError):
            return  # what lies inside a broken call is no call
        yield text[end:start], value
        end, start = after, text.find("{", after)


def _parse_value(text: str) -> Any:
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except ValueError:
        return text
