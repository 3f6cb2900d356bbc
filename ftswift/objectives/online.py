"""What the objectives share that replace a batch's rows with the model's own samples."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ftswift.data.repeated_prompts import SLOT, Slot
from ftswift.data.templates.encoder import Example
from ftswift.objectives.batch import StepBatch
from ftswift.rollouts.rollout import Collate


def own_slots(batch: StepBatch) -> list[Slot]:
    """Returns the slots of a batch's rows, without those that only fill out a rank's share."""
    return [batch[SLOT][row] for row in batch.trained_rows()]


def with_examples(batch: StepBatch, examples: Sequence[Example], collate: Collate) -> StepBatch:
    """Returns a batch of these examples. Without any, it is the given one, which then has no labels."""
    if not examples:
        return replace(batch, extras={})
    return StepBatch.from_collated(collate(examples), causal=batch.causal, training=batch.training)


def at_labels(batch: StepBatch, by_row: Sequence[Sequence[float]]) -> Tensor:
    """Lays each row's values out over its labels. A row without labels takes none."""
    mask = batch.label_mask
    values = [value for row, is_used in zip(by_row, mask.any(1), strict=False) if is_used for value in row]
    return torch.zeros(mask.shape).masked_scatter(mask, torch.tensor(values, dtype=torch.float32))
