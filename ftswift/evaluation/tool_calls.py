"""Compares a response's tool calls with those that it should make."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass

from ftswift.data.conversation import Message
from ftswift.generation.tool_calls import Call, parse_calls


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


def _canonical(calls: Sequence[Call]) -> str:
    """Serializes calls regardless of their order or their keys' order, and with 1.0 as 1."""

    def number(text: str) -> float:
        return int(value) if (value := float(text)).is_integer() else value

    plain = json.loads(json.dumps(calls), parse_float=number)
    return "\n".join(sorted(f"{name} {json.dumps(args, ensure_ascii=False, sort_keys=True)}" for name, args in plain))
