"""Pairs a question with its reference answer and the model's response, and generates responses across ranks."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from ftswift.data.conversation import Conversation, Message, count_image_placeholders
from ftswift.evaluation.tool_calls import ReferenceCalls
from ftswift.utils.errors import InputError
from ftswift_backends.ranks import Ranks

GenerateFunction = Callable[[Sequence[Conversation]], list[str]]


@dataclass(frozen=True)
class Prediction:
    """A prediction is a question, its reference answer (`label`) and, once generated, the model's `response`."""

    question: Conversation
    label: str
    response: str = ""
    calls: ReferenceCalls | None = None
    reasoning: str = ""
    """The reference's reasoning, if it is not in the label."""

    @classmethod
    def from_conversation(cls, row: Conversation) -> Self:
        """Makes a row's last answer the reference, and the messages before it the question."""
        answers = [index for index, message in enumerate(row.messages) if message["role"] == "assistant"]
        if not answers or answers[-1] == 0:
            raise InputError(f"{row.origin} has no question and answer to score; give conversations, not plain text.")
        messages, answer = row.messages[: answers[-1]], row.messages[answers[-1]]
        label = answer["content"] or json.dumps(answer.get("tool_calls"), ensure_ascii=False)
        calls = ReferenceCalls(answer) if "tool_calls" in answer else None
        question = replace(row, messages=messages, images=row.images[: count_image_placeholders(messages)])
        return cls(question, label, calls=calls, reasoning=answer.get("reasoning_content") or "")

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

    def as_row(self) -> dict[str, Any]:
        """Returns the prediction as a row of `predictions.jsonl`."""
        return {**self.question.as_row(), "response": self.response, "label": self.label}


@dataclass(frozen=True, kw_only=True)
class DistributedPredictor:
    """Generates responses in batches, which are dealt among the ranks."""

    generate: GenerateFunction
    ranks: Ranks
    batch_size: int
    needs_lockstep: bool = False
    """Whether all ranks must call `generate` equally often, as they must when weights are sharded."""

    def __call__(self, pending: Sequence[Prediction]) -> list[Prediction]:
        """Returns each prediction with its response, in order, on every rank."""
        questions = [prediction.question for prediction in pending]
        batches = [questions[start : start + self.batch_size] for start in range(0, len(questions), self.batch_size)]
        responses = [response for batch in self._generate_across_ranks(batches) for response in batch]
        return [replace(prediction, response=response) for prediction, response in zip(pending, responses, strict=True)]

    def _generate_across_ranks(self, batches: list[list[Conversation]]) -> list[list[str]]:
        size, own_batches = self.ranks.size, batches[self.ranks.rank :: self.ranks.size]
        if self.needs_lockstep and len(own_batches) * size < len(batches):
            own_batches = [*own_batches, batches[0][:1]]
        by_rank = self.ranks.all_gather(list(map(self.generate, own_batches)))
        return [by_rank[index % size][index // size] for index in range(len(batches))]


def _without_reasoning(text: str) -> str:
    return text.rpartition("</think>")[2].strip()
