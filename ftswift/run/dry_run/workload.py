"""Sampling some of a run's steps, and counting their tokens as training would split them."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ftswift.data.collation import GROUP_IDS, Item, PaddingCollator, as_group
from ftswift.data.constants import IGNORE_INDEX
from ftswift.data.images.processor import VisionProcessor
from ftswift.data.templates.encoder import Example
from ftswift.fast.path import TunedPath

SAMPLED_ROWS = 2048


@dataclass
class Workload:
    """Token counts over the sampled steps."""

    rows: int = 0
    tokens: int = 0
    labels: int = 0
    padded_tokens: int = 0
    """In batches of --batch_size."""
    computed_tokens: int = 0
    computed_logits: int = 0
    passes: set[int] = field(default_factory=set)
    """The tokens in each."""


def sample_steps(
    items: Any, vision: VisionProcessor | None, step_rows: int, steps: int, *, in_order: bool
) -> list[list[Item]]:
    """Samples steps of the data set's items. The longest that the run may meet is among them: it may set the peak."""
    count = min(len(items), steps * step_rows) if in_order else len(items)
    taken = min(count, step_rows * max(SAMPLED_ROWS // step_rows, 1))
    order = list(range(taken)) if in_order else random.Random(0).sample(range(count), taken)
    if (longest := int(items.lengths[:count].argmax())) not in order:
        order[-1] = longest
    image = vision.media_token_ids if vision else []
    sampled: list[Item] = [
        [_with_own_image_tokens(example, image, -1 - index) for example in as_group(items[index])] for index in order
    ]
    return [sampled[start : start + step_rows] for start in range(0, len(sampled), step_rows)]


def measure_workload(
    steps: Sequence[list[Item]], model: Any, path: TunedPath | None, *, batch_size: int, devices: int
) -> Workload:
    """Counts the tokens and logits that the steps would compute, on `path` and in padded batches."""
    workload, collate = Workload(), PaddingCollator(0)
    for shard in (step[device::devices] for step in steps for device in range(min(devices, len(step)))):
        batches = [collate(shard[start : start + batch_size]) for start in range(0, len(shard), batch_size)]
        padded = [_padded_size(batch, model) for batch in batches]
        labels = sum(int((batch["labels"] != IGNORE_INDEX).sum()) for batch in batches)
        workload.rows, workload.labels = workload.rows + len(shard), workload.labels + labels
        workload.tokens += sum(len(row["input_ids"]) for item in shard for row in as_group(item))
        workload.tokens += labels * model.config.is_encoder_decoder
        workload.padded_tokens += sum(padded)
        passes = padded if path is None else _pass_tokens(path, collate(shard))
        workload.computed_tokens += sum(passes)
        workload.computed_logits += labels if path else sum(batch["labels"].numel() for batch in batches)
        workload.passes.update(passes)
    return workload


def _pass_tokens(path: TunedPath, batch: dict[str, Any]) -> list[int]:
    group_ids = batch.pop(GROUP_IDS).tolist() if GROUP_IDS in batch else None
    return [each.micro_batch.tokens for each in path.split(batch, group_ids)]


def _padded_size(batch: dict[str, Any], model: Any) -> int:
    return batch["input_ids"].numel() + batch["labels"].numel() * model.config.is_encoder_decoder


def _with_own_image_tokens(example: Example, image: list[int], mark: int) -> Example:
    """Gives the row an image token of its own, or rows with different images would seem to share a prefix."""
    ids = [mark if token in image else token for token in example["input_ids"]]
    return Example(input_ids=ids, labels=example["labels"])
