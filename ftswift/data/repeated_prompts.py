"""A data set with one item for each completion that a run will sample."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ftswift.data.constants import IGNORE_INDEX
from ftswift.data.mixing import EpochDataset
from ftswift.data.templates.encoder import Example

SLOT = "slot"


@dataclass(frozen=True, kw_only=True)
class Slot:
    """One completion to sample. Its numbers seed it, so it is the same on any rank and after any resume."""

    example: Example
    draw: int
    """The number of its batch of completions, through all epochs; -1 in validation."""
    group: int
    generation: int
    iteration: int
    """How many optimizer steps that batch has had."""


@dataclass(kw_only=True)
class RepeatedPrompts(EpochDataset):
    """Serves each step's prompts `generations` times in a row, and each step `iterations` times.

    An item is a stand-in whose `slot` column has the example, so that ranks and batches can cut a step anywhere.
    """

    examples: Any
    generations: int
    prompts_in_step: int | None = None
    """None in validation, which has no steps."""
    iterations: int = 1
    seed: int | None = None
    """Shuffles each epoch, unless the examples are a mix that does so itself."""

    def __post_init__(self) -> None:
        count = len(self.examples)
        self._width = self.prompts_in_step or count
        self._draws = math.ceil(count / self._width)
        # A step that is repeated must be full, so the epoch's last one starts over.
        self._prompts = count if self.iterations == 1 else self._draws * self._width
        self._epoch, self._order = -1, np.arange(count)

    def __len__(self) -> int:
        return self._prompts * self.generations * self.iterations

    def __getitem__(self, index: Any) -> Any:
        slot = self.slot(index)
        token = slot.example["input_ids"][-1]
        return Example(input_ids=[token, token], labels=[IGNORE_INDEX, token], columns={SLOT: slot})

    def slot(self, index: int) -> Slot:
        """Returns the slot at an index. Those past the length are later epochs'."""
        epoch, position = divmod(index, len(self))
        step, row = divmod(position, self._width * self.generations)
        (draw, iteration), (group, generation) = divmod(step, self.iterations), divmod(row, self.generations)
        return Slot(
            example=self._example(epoch, (draw * self._width + group) % len(self.examples)),
            draw=epoch * self._draws + draw if self.prompts_in_step else -1,
            group=group,
            generation=generation,
            iteration=iteration,
        )

    def _example(self, epoch: int, position: int) -> Example:
        if isinstance(self.examples, EpochDataset):
            return self.examples[epoch * len(self.examples) + position]
        if self.seed is not None and epoch != self._epoch:
            self._epoch, self._order = epoch, np.random.RandomState([self.seed, epoch]).permutation(len(self.examples))
        return self.examples[int(self._order[position])]


@dataclass(frozen=True)
class LongestCompletions(Sequence[Example]):
    """Stands for those items in a plan: each prompt with a completion of its own, as long as one may get."""

    prompts: RepeatedPrompts
    completion_length: int

    @property
    def lengths(self) -> np.ndarray:
        """Ones, since a plan then takes the steps in order, and keeps each group together."""
        return np.ones(len(self))

    def __len__(self) -> int:
        return len(self.prompts)

    def __getitem__(self, index: Any) -> Any:
        slot = self.prompts.slot(index)
        prompt, completion = slot.example["input_ids"], [slot.generation] * self.completion_length
        return Example(input_ids=prompt + completion, labels=[IGNORE_INDEX] * len(prompt) + completion)
