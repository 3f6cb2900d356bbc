"""A row as a question and its true answer, and the model's answers to many."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from ftswift.data.conversation import Conversation, Message, count_marks
from ftswift.evaluation.tool_calls import TrueCalls
from ftswift.utils.errors import InputError
from ftswift_backends.ranks import Ranks

Answering = Callable[[Sequence[Conversation]], list[str]]


@dataclass(frozen=True)
class Prediction:
    question: Conversation
    label: str
    response: str = ""
    calls: TrueCalls | None = None
    reasoning: str = ""
    """The true answer's, if it is not in the label."""

    @classmethod
    def asking(cls, row: Conversation) -> Self:
        """For its last answer, which is cut off with whatever follows."""
        answers = [index for index, message in enumerate(row.messages) if message["role"] == "assistant"]
        if not answers or answers[-1] == 0:
            raise InputError(f"{row.origin} has no question and answer to score; give conversations, not plain text.")
        asked, answer = row.messages[: answers[-1]], row.messages[answers[-1]]
        label = answer["content"] or json.dumps(answer.get("tool_calls"), ensure_ascii=False)
        calls = TrueCalls(answer) if "tool_calls" in answer else None
        question = replace(row, messages=asked, images=row.images[: count_marks(asked)])
        return cls(question, label, calls=calls, reasoning=answer.get("reasoning_content") or "")

    @property
    def said(self) -> str:
        return _without_reasoning(self.response)

    @property
    def wanted(self) -> str:
        return _without_reasoning(self.label)

    @property
    def full_label(self) -> str:
        """The reference answer with its reasoning: all that a correct response may have to generate."""
        return self.reasoning + self.label

    @property
    def compared(self) -> tuple[str, str]:
        """What was said and what was wanted. Tool calls are parsed, so that their wording does not count."""
        return self.calls.compared_with(self.said) if self.calls else (self.said, self.wanted)

    @property
    def matches(self) -> bool:
        said, wanted = self.compared
        return said == wanted

    def with_rendered_calls(self, write: Callable[[Conversation, Message], str]) -> Self:
        if self.calls is None:
            return self
        written = _without_reasoning(write(self.question, self.calls.message))
        return replace(self, calls=replace(self.calls, written=written))

    def as_row(self) -> dict[str, Any]:
        return {**self.question.as_row(), "response": self.response, "label": self.label}


@dataclass(frozen=True, kw_only=True)
class DistributedPredictor:
    generate: Answering
    ranks: Ranks
    batch_size: int
    needs_lockstep: bool = False
    """Weights are sharded, so all ranks must make as many calls."""

    def __call__(self, asked: Sequence[Prediction]) -> list[Prediction]:
        """Each row once, in order, on every rank."""
        questions = [each.question for each in asked]
        batches = [questions[start : start + self.batch_size] for start in range(0, len(questions), self.batch_size)]
        responses = [response for batch in self._shared(batches) for response in batch]
        return [replace(each, response=response) for each, response in zip(asked, responses, strict=True)]

    def _shared(self, batches: list[list[Conversation]]) -> list[list[str]]:
        size, own = self.ranks.size, batches[self.ranks.rank :: self.ranks.size]
        if self.needs_lockstep and len(own) * size < len(batches):
            own = [*own, batches[0][:1]]
        by_rank = self.ranks.all_gather(list(map(self.generate, own)))
        return [by_rank[index % size][index // size] for index in range(len(batches))]


def _without_reasoning(text: str) -> str:
    return text.rpartition("</think>")[2].strip()
