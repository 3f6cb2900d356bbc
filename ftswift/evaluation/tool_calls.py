"""Parses tool calls from the text that chat templates have models write."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ftswift.data.conversation import Message

Call = tuple[str, dict[str, Any]]

NAME = re.compile(r"[\w.-]+")
TAGGED_CALL = re.compile(r"(?:<function=|<tool_call>\s*(?=[\w.-]+\s*<))([\w.-]+)(.*?)</(?:function|tool_call)>", re.S)
TAGGED_ARGUMENT = re.compile(
    r"(?:<parameter=|<arg_key>)([^<>]+)(?:>|</arg_key>\s*<arg_value>)\n?(.*?)\n?</(?:parameter|arg_value)>", re.S
)


@dataclass(frozen=True)
class ReferenceCalls:
    """The tool calls that a response should make."""

    message: Message
    rendered: str = ""
    """The same calls as the model's template writes them, once that is known."""

    @property
    def calls(self) -> list[Call]:
        """The name and parsed arguments of each call."""
        functions = (call["function"] for call in self.message["tool_calls"])
        return [(function["name"], json.loads(function["arguments"])) for function in functions]

    def compared_with(self, response: str) -> tuple[str, str]:
        """Returns the response and the reference, each as its calls in canonical form.

        Text with no call stays as it is.
        """
        reference = _canonical(self.calls)
        if self.rendered and response == self.rendered:  # in a form that is not parsed here
            return reference, reference
        # A call counts only with what the template opens it with, or no server would take it for one.
        opening = re.split(rf"[{{]|{re.escape(self.calls[0][0])}", self.rendered)[0]
        has_opening = "".join(opening.split()) in "".join(response.split())
        predicted = parse_calls(response, self.calls) if has_opening else []
        return _canonical(predicted) if predicted else response, reference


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


def _canonical(calls: Sequence[Call]) -> str:
    """Serializes calls regardless of their order or their keys' order, and with 1.0 as 1."""

    def number(text: str) -> float:
        return int(value) if (value := float(text)).is_integer() else value

    plain = json.loads(json.dumps(calls), parse_float=number)
    return "\n".join(sorted(f"{name} {json.dumps(args, ensure_ascii=False, sort_keys=True)}" for name, args in plain))
