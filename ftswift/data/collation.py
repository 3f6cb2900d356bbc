"""From examples to a padded batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ftswift.data.images.processor import VisionProcessor
from ftswift.data.templates.encoder import IGNORE_INDEX, Example


@dataclass(frozen=True)
class PaddingCollator:
    """Pads on the right and masks by position, never by id: the pad token may also end answers."""

    pad_token_id: int
    vision: VisionProcessor | None = None
    """Reads the rows' images, here and so in the loader's workers."""

    def __call__(self, examples: Sequence[Example]) -> dict[str, torch.Tensor]:
        ids = [example["input_ids"] for example in examples]
        batch = {
            "input_ids": pad(ids, self.pad_token_id),
            "attention_mask": pad([[1] * len(row) for row in ids], 0),
            "labels": pad([example["labels"] for example in examples], IGNORE_INDEX),
        }
        if self.vision is None:
            return batch
        images = [reference for example in examples for reference in example.get("images", ())]
        return self.vision.merge_inputs(batch, self.vision.image_inputs(images))


@dataclass(frozen=True)
class WholeBatchesCollator:
    """For a step that is loaded at once: leaves out the rows that do not fill one of its batches."""

    collate: Callable[[Sequence[Example]], Any]
    batch_rows: int

    def __call__(self, examples: Sequence[Example]) -> Any:
        return self.collate(examples[: len(examples) - len(examples) % self.batch_rows])


def pad(rows: Sequence[Sequence[int]], filler: int, side: str = "right") -> torch.Tensor:
    tensors = [torch.tensor(row, dtype=torch.long) for row in rows]
    return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=filler, padding_side=side)
