"""Collating examples, or groups of examples, into a padded batch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ftswift.data.constants import IGNORE_INDEX
from ftswift.data.images.processor import VisionProcessor
from ftswift.data.templates.encoder import Example

GROUP_IDS, COLUMNS = "group_ids", "columns"

Item = Example | Sequence[Example]
"""One item of a data set: an example, or a group of examples whose loss couples them."""


@dataclass(frozen=True)
class PaddingCollator:
    """Pads on the right and masks by position, never by id: the pad token may also end answers.

    Groups are flattened, and numbered in `group_ids`. Extra columns go under `columns`: numbers as a tensor, and
    anything else as a list, with None for a row that lacks it.
    """

    pad_token_id: int
    vision: VisionProcessor | None = None
    """Loads the rows' images. It does so here, so that the work falls to the data loader's workers."""

    def __call__(self, items: Sequence[Item]) -> dict[str, Any]:
        """Returns `input_ids`, `attention_mask` and `labels` as (rows, length) tensors, with any image inputs."""
        groups = [as_group(item) for item in items]
        examples = [example for group in groups for example in group]
        ids = [example["input_ids"] for example in examples]
        batch: dict[str, Any] = {
            "input_ids": pad(ids, self.pad_token_id),
            "attention_mask": pad([[1] * len(row) for row in ids], 0),
            "labels": pad([example["labels"] for example in examples], IGNORE_INDEX),
        }
        if self.vision is not None:
            images = [reference for example in examples for reference in example.get("images", ())]
            batch = self.vision.merge_inputs(batch, self.vision.image_inputs(images), keep_lengths=True)
        if len(examples) > len(groups):
            batch[GROUP_IDS] = torch.tensor([number for number, group in enumerate(groups) for _ in group])
        columns = [example.get("columns", {}) for example in examples]
        if names := dict.fromkeys(name for row in columns for name in row):
            batch[COLUMNS] = {name: _column([row.get(name) for row in columns]) for name in names}
        return batch


@dataclass(frozen=True)
class DropLastCollator:
    """Applies `drop_last` to a step that is loaded at once: leaves out the items that do not fill a batch."""

    collate: Callable[[Sequence[Item]], Any]
    batch_size: int

    def __call__(self, items: Sequence[Item]) -> Any:
        """Collates the items that fill whole batches."""
        return self.collate(items[: len(items) - len(items) % self.batch_size])


def as_group(item: Item) -> Sequence[Example]:
    """Returns the examples of a data set's item."""
    if not isinstance(item, Mapping):
        return item
    return [item, item["partner"]] if "partner" in item else [item]


def pad(rows: Sequence[Sequence[int]], filler: int, side: str = "right") -> torch.Tensor:
    """Pads rows of token ids to a (rows, longest) tensor."""
    tensors = [torch.tensor(row, dtype=torch.long) for row in rows]
    return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=filler, padding_side=side)


def _column(values: list[Any]) -> Any:
    is_numeric = all(isinstance(value, float) or (isinstance(value, int) and abs(value) < 2**63) for value in values)
    return torch.tensor(values) if is_numeric else values
