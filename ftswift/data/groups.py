"""A data set whose items are groups of examples, such as preference pairs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ftswift.data.examples import Examples
from ftswift.data.templates.encoder import Example


class GroupedExamples(Sequence[list[Example]]):
    """Serves each group as one item, so that no sampler, batch or rank can separate its examples."""

    def __init__(self, examples: Examples, groups: list[list[int]]) -> None:
        self._examples, self._groups = examples, groups
        self.lengths = np.array([examples.lengths[group].sum() for group in groups])
        has_images = np.array([(examples.modality_lengths[group] > 0).any() for group in groups])
        self.modality_lengths = np.where(has_images, self.lengths, -self.lengths)

    @property
    def dataset_ids(self) -> np.ndarray:
        """The number of the data set that each group comes from."""
        return self._examples.dataset_ids[[group[0] for group in self._groups]]

    def __len__(self) -> int:
        return len(self._groups)

    def __getitem__(self, index: Any) -> Any:
        return [self._examples[row] for row in self._groups[index]]
