"""One sampled completion with its prompt, and the batch that trains on several."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ftswift.data.collation import Item
from ftswift.data.constants import IGNORE_INDEX
from ftswift.data.templates.encoder import Example
from ftswift.data.templates.prompt_examples import ROW

Collate = Callable[[Sequence[Item]], dict[str, Any]]


@dataclass(kw_only=True)
class Rollout:
    """A completion of a prompt. Its fields are JSON values, since a checkpoint may hold it."""

    prompt: Example
    group: int
    generation: int
    ids: list[int]
    text: str
    """With what the template wrote of the answer, such as an opening think tag, and with special tokens."""
    is_truncated: bool
    sampler_logps: list[float]
    attempt: int = 0
    """Which draw of `--dynamic_sample` it comes from; 0 has the step's own prompt."""
    rewards: dict[str, float | None] = field(default_factory=dict)
    """By function; None where one passed."""
    reward: float = 0.0
    """Their weighted sum."""
    advantage: float = 0.0
    old_logps: list[float] | None = None
    reference_logps: list[float] | None = None

    @property
    def row(self) -> dict[str, Any]:
        """The prompt's `messages`, and its row's other columns."""
        return self.prompt.get("columns", {}).get(ROW, {})

    @property
    def is_scored(self) -> bool:
        """False if every reward passed on it, so that its 0 is no judgement."""
        return any(value is not None for value in self.rewards.values())

    def as_example(self, *, is_trained: bool = True) -> Example:
        """Returns the prompt and the completion, with the completion's tokens labelled."""
        prompt = self.prompt["input_ids"]
        labels = self.ids if is_trained else [IGNORE_INDEX] * len(self.ids)
        example = Example(input_ids=prompt + self.ids, labels=[IGNORE_INDEX] * len(prompt) + labels)
        if "images" in self.prompt:
            example["images"] = self.prompt["images"]
        return example
