"""Some of a run's steps, cut as training would cut them."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ftswift.data.collation import PaddingCollator
from ftswift.data.pipeline import PreparedData
from ftswift.data.templates.encoder import IGNORE_INDEX, Example
from ftswift.fast.path import TunedPath

SAMPLED_ROWS = 2048


@dataclass
class Work:
    rows: int = 0
    tokens: int = 0
    labels: int = 0
    padded_tokens: int = 0
    """In batches of --batch_size."""
    computed_tokens: int = 0
    computed_logits: int = 0
    passes: set[int] = field(default_factory=set)
    """The tokens in each."""


def sample_steps(data: PreparedData, step_rows: int, steps: int, *, in_order: bool) -> list[list[Example]]:
    """The longest row that the run may meet is among them, since it may decide the peak."""
    count = min(len(data.examples), steps * step_rows) if in_order else len(data.examples)
    taken = min(count, step_rows * max(SAMPLED_ROWS // step_rows, 1))
    order = list(range(taken)) if in_order else random.Random(0).sample(range(count), taken)
    if (longest := int(data.examples.lengths[:count].argmax())) not in order:
        order[-1] = longest
    image = data.preprocessor.vision.token_id if data.preprocessor.vision else None
    rows = [_with_own_image_tokens(data.examples[index], image, -1 - index) for index in order]
    return [rows[start : start + step_rows] for start in range(0, len(rows), step_rows)]


def measure_work(
    steps: Sequence[list[Example]], model: Any, path: TunedPath | None, *, batch_rows: int, devices: int
) -> Work:
    work, collate = Work(), PaddingCollator(0)
    for share in (step[device::devices] for step in steps for device in range(min(devices, len(step)))):
        batches = [collate(share[start : start + batch_rows]) for start in range(0, len(share), batch_rows)]
        padded = [_slots(batch, model) for batch in batches]
        labels = sum(int((batch["labels"] != IGNORE_INDEX).sum()) for batch in batches)
        work.rows, work.labels = work.rows + len(share), work.labels + labels
        work.tokens += sum(len(row["input_ids"]) for row in share)
        work.tokens += labels * model.config.is_encoder_decoder
        work.padded_tokens += sum(padded)
        passes = padded if path is None else [one.micro_batch.tokens for one in path.split(collate(share))]
        work.computed_tokens += sum(passes)
        work.computed_logits += labels if path else sum(batch["labels"].numel() for batch in batches)
        work.passes.update(passes)
    return work


def _slots(batch: dict[str, Any], model: Any) -> int:
    return batch["input_ids"].numel() + batch["labels"].numel() * model.config.is_encoder_decoder


def _with_own_image_tokens(example: Example, image: int | None, mark: int) -> Example:
    """Or rows with different images would seem to share a prefix."""
    ids = [mark if token == image else token for token in example["input_ids"]]
    return Example(input_ids=ids, labels=example["labels"])
