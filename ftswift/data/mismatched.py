"""Gives each of KTO's examples a partner: its own prompt with another row's answer, from which the KL is estimated."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ftswift.data.constants import IGNORE_INDEX
from ftswift.data.examples import Examples
from ftswift.data.templates.encoder import Example, answer_start
from ftswift.data.templates.pair_examples import with_partner


class MismatchedExamples(Sequence[Example]):
    """Draws once, from the seed, whose answer each example gets. None gets its own, unless it is alone."""

    def __init__(self, examples: Examples, mismatch: "Mismatch", seed: int) -> None:
        self._examples, self._mismatch = examples, mismatch
        order = np.random.RandomState(seed).permutation(len(examples))  # whose numbers never change with NumPy
        self._donors = np.roll(order, 1)[order.argsort()]
        self.lengths, self.modality_lengths = examples.lengths, examples.modality_lengths
        self.dataset_ids = examples.dataset_ids

    def __len__(self) -> int:
        return len(self._examples)

    def __getitem__(self, index: Any) -> Any:
        return self._mismatch(self._examples[index], self._examples[int(self._donors[index])])


@dataclass(frozen=True)
class Mismatch:
    """Joins one example's prompt and another's answer, within the length limit."""

    max_length: int | None
    is_encoder_decoder: bool

    def __call__(self, example: Example, donor: Example) -> Example:
        """Returns the example with that partner."""
        partner = example.copy()
        if self.is_encoder_decoder:
            partner["labels"] = donor["labels"]
        else:
            # Only the last run of labels is free of images.
            end, start = answer_start(example), answer_start(donor)
            partner["input_ids"] = (example["input_ids"][:end] + donor["input_ids"][start:])[: self.max_length]
            partner["labels"] = ([IGNORE_INDEX] * end + donor["labels"][start:])[: self.max_length]
        return with_partner(example, partner, example["columns"])
