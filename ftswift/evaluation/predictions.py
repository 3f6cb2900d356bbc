"""Pairs a question with its reference answer and the model's response, and says what produces responses."""

import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol, Self

from ftswift.data.conversation import Conversation, Message, count_image_placeholders
from ftswift.data.formats.prompts import SOLUTION
from ftswift.evaluation.tool_calls import ReferenceCalls
from ftswift.utils.errors import InputError

ORIGIN = re.compile(
    r"(?P<file>.*?)(, sheet (?P<sheet>.*))?, (line|row) (?P<line>\d+)(, item (?P<item>\d+))?", re.DOTALL
)
OWN_KEYS = ("dataset", "messages", "response", "label", "correct", "loss", "file", "sheet", "line", "item", "baseline")
"""A column of one of these names is written as `row_<name>`."""
CHOSEN = "chosen"


class RowLoss(NamedTuple):
    """A row's summed loss, the number of labels that it is summed over, and how many of those were predicted."""

    total: float
    labels: int
    correct: int


@dataclass(frozen=True)
class Prediction:
    """A prediction is a question, its reference answer (`label`) and, once generated, the model's `response`."""

    question: Conversation
    label: str
    response: str = ""
    calls: ReferenceCalls | None = None
    reasoning: str = ""
    """The reference's reasoning, if it is not in the label."""
    conversation: Conversation | None = None
    """The whole row, if it should get a loss."""
    number: int = 0
    """Its position among all rows of the command. It seeds sampling, and pairs the predictions of two models."""
    loss: RowLoss | None = None
    details: Mapping[str, Any] = field(default_factory=dict)
    """What else the model gave for the row, as JSON values to write beside the response."""

    @classmethod
    def from_conversation(cls, row: Conversation, *, needs_answer: bool = True) -> Self:
        """Makes a row's last answer the reference, and the messages before it the question.

        A row that ends in a question, as GRPO's do, has its `solution` as the reference.
        """
        solution = row.columns.get(SOLUTION)
        if row.messages and row.messages[-1]["role"] != "assistant" and (solution is not None or not needs_answer):
            return cls(row, solution if isinstance(solution, str) else _as_json(solution))
        answers = [index for index, message in enumerate(row.messages) if message["role"] == "assistant"]
        if not answers or answers[-1] == 0:
            raise InputError(f"{row.origin} has no question and answer to score; give conversations, not plain text.")
        messages, answer = row.messages[: answers[-1]], row.messages[answers[-1]]
        label = answer["content"] or json.dumps(answer.get("tool_calls"), ensure_ascii=False)
        calls = ReferenceCalls(answer) if "tool_calls" in answer else None
        question = replace(row, messages=messages, images=row.images[: count_image_placeholders(messages)])
        return cls(question, label, calls=calls, reasoning=answer.get("reasoning_content") or "", conversation=row)

    @classmethod
    def for_classifier(cls, row: Conversation) -> Self:
        """Makes the whole row the question. The reference is its label, or for a pair that the chosen side wins."""
        return cls(row, CHOSEN if row.rejected else json.dumps(row.extras["label"]) if "label" in row.extras else "")

    @property
    def response_text(self) -> str:
        """The response without its reasoning."""
        return _without_reasoning(self.response)

    @property
    def label_text(self) -> str:
        """The reference without its reasoning."""
        return _without_reasoning(self.label)

    @property
    def full_label(self) -> str:
        """The reference answer with its reasoning: all that a correct response may have to generate."""
        return self.reasoning + self.label

    @property
    def compared(self) -> tuple[str, str]:
        """The response and the reference as metrics compare them.

        Tool calls are parsed, so their wording does not count.
        """
        return self.calls.compared_with(self.response_text) if self.calls else (self.response_text, self.label_text)

    @property
    def matches(self) -> bool:
        """Whether the response matches the reference exactly."""
        response, reference = self.compared
        return response == reference

    def with_rendered_calls(self, render: Callable[[Conversation, Message], str]) -> Self:
        """Returns a copy that also has the reference's tool calls as `render` writes them."""
        if self.calls is None:
            return self
        rendered = _without_reasoning(render(self.question, self.calls.message))
        return replace(self, calls=replace(self.calls, rendered=rendered))

    def with_default_system(self, system: str | None) -> Self:
        """Returns a copy with this system prompt, unless the row has its own."""
        conversation = self.conversation and self.conversation.with_default_system(system)
        return replace(self, question=self.question.with_default_system(system), conversation=conversation)

    def as_row(self, *, correct: bool | None) -> dict[str, Any]:
        """Returns the prediction as a row of JSONL, after the other columns of the row that it came from."""
        loss = self.loss.total / self.loss.labels if self.loss else math.nan
        own = {
            **replace(self.question, columns={}).as_row(),
            **{"response": self.response, "label": self.label or None, **self.details},
            **{"correct": correct, "loss": loss if math.isfinite(loss) else None},
            **_place(self.question.origin),
        }
        columns = self.question.columns.items()
        return {f"row_{name}" if name in own or name in OWN_KEYS else name: value for name, value in columns} | own


class Predictor(Protocol):
    """A loaded model that answers rows. Batches, ranks, progress, continuing, files and metrics are the caller's."""

    @property
    def settings(self) -> dict[str, Any]:
        """The settings that it worked out by itself, for the result's description."""

    def prepare(self, pending: Sequence[Prediction]) -> list[Prediction]:
        """Sees all rows before the first is answered, and returns those that it can answer, in order."""

    def predict(self, batch: Sequence[Prediction]) -> list[Prediction]:
        """Returns each row with its `response`, and any `loss` and `details`. Earlier batches have no effect on it."""


def json_line(row: Mapping[str, Any]) -> str:
    """Returns a row as a line of JSONL. A byte of a file's name that is not text stays an escape."""
    return json.dumps(row, ensure_ascii=False).encode(errors="backslashreplace").decode() + "\n"


def _as_json(value: Any) -> str:
    return "" if value is None else json.dumps(value, ensure_ascii=False)


def _place(origin: str) -> dict[str, Any]:
    """Splits "test.jsonl, line 7" into its file and line."""
    parts = found.groupdict() if (found := ORIGIN.fullmatch(origin)) else {}
    return {name: int(part) if name in ("line", "item") else part for name, part in parts.items() if part is not None}


def _without_reasoning(text: str) -> str:
    return text.rpartition("</think>")[2].strip()
