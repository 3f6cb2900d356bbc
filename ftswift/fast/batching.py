"""Cutting a padded step batch into micro-batches that fit a token budget."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ftswift.data.templates.encoder import IGNORE_INDEX
from ftswift.fast.packing import Layout, Row, pack, shared_length

Batch = Mapping[str, torch.Tensor]

TEXT_INPUTS = {"input_ids", "attention_mask", "labels"}
# A cut repeats the shared prefix. Within the budget, cut only where the repeat is this small a share.
TOLERATED_REPEAT = 1 / 16
TOLERATED_PADDING = 1 / 8


@dataclass(frozen=True, kw_only=True)
class MicroBatch:
    inputs: dict[str, torch.Tensor]
    label_slots: torch.Tensor
    """For each label, the position that predicts it, counted through the flattened batch."""
    targets: torch.Tensor
    label_rows: torch.Tensor
    """For each label, its row in the step batch."""
    tokens: int
    layout: Layout | None = None


@dataclass(frozen=True)
class TokenLimits:
    budget: int
    """What memory allows. Only a single row may exceed it."""
    target: int
    """What keeps the device busy: more would cost memory and gain no speed."""
    keys_per_token: int | None = None
    """For a kernel that copies a prefix's keys for each row: how many it may hold for each token of the budget."""


def unsupported_batch_reason(batch: Mapping[str, Any], *, is_encoder_decoder: bool) -> str | None:
    """Why the tuned path cannot stand in for the model's own forward pass on this batch."""
    if extra := set(batch) - TEXT_INPUTS:
        return f"the batch has other inputs ({', '.join(sorted(extra))})"
    tensors = [batch.get("input_ids"), batch.get("labels"), *batch.values()]
    if not all(isinstance(tensor, torch.Tensor) and tensor.ndim == 2 for tensor in tensors):
        return "the batch is not rows of input_ids and labels"
    mask = _mask(batch)
    if (mask[:, 1:] & ~mask[:, :-1]).any() or not mask[:, 0].all():
        return "the batch is not padded on the right"
    if not is_encoder_decoder and (
        batch["labels"].shape != mask.shape or (batch["labels"][~mask] != IGNORE_INDEX).any()
    ):
        return "the batch has labels outside its tokens"
    return None


def split_packed(batch: Batch, limits: TokenLimits) -> list[MicroBatch]:
    groups: list[list[Row]] = []
    size = keys = 0
    for row in sorted(_rows(batch)):
        shared = shared_length(groups[-1][-1], row) if groups else 0
        grown = size + len(row.ids) - shared
        cheap_to_cut = shared <= limits.target * TOLERATED_REPEAT or grown > limits.target + shared / TOLERATED_REPEAT
        too_many_keys = limits.keys_per_token and keys + len(row.ids) > limits.keys_per_token * limits.budget
        if not groups or grown > limits.budget or too_many_keys or (grown > limits.target and cheap_to_cut):
            groups.append([])
            grown, keys = len(row.ids), 0
        groups[-1].append(row)
        size, keys = grown, keys + len(row.ids)
    return [_packed(rows) for rows in groups]


def split_padded(
    batch: Batch, limits: TokenLimits, decoder_inputs: Callable[[torch.Tensor], torch.Tensor] | None
) -> list[MicroBatch]:
    """For models that cannot be packed: rows of similar length go together. `decoder_inputs` makes an
    encoder-decoder's from the labels."""
    lengths = _mask(batch).sum(1).tolist()
    labelled = batch["labels"] != IGNORE_INDEX
    if decoder_inputs is None:
        labelled[:, 0] = False
        target_lengths = [0] * len(lengths)
    else:
        target_lengths = (labelled * torch.arange(1, labelled.shape[1] + 1, device=labelled.device)).amax(1).tolist()

    def widths(rows: list[int]) -> tuple[int, int]:
        return max(lengths[row] for row in rows), max(target_lengths[row] for row in rows)

    def fits(rows: list[int]) -> bool:
        size = len(rows) * sum(widths(rows))
        padding = size - sum(lengths[row] + target_lengths[row] for row in rows)
        return size <= min(limits.budget, limits.target) and padding <= limits.target * TOLERATED_PADDING

    groups: list[list[int]] = []
    for row in sorted(labelled.any(1).nonzero().flatten().tolist(), key=lengths.__getitem__, reverse=True):
        if not groups or not fits([*groups[-1], row]):
            groups.append([])
        groups[-1].append(row)
    return [_padded(batch, rows, *widths(rows), decoder_inputs) for rows in groups]


def _mask(batch: Batch) -> torch.Tensor:
    return batch.get("attention_mask", torch.ones_like(batch["input_ids"])).bool()


def _rows(batch: Batch) -> list[Row]:
    rows = []
    for index, (ids, labels) in enumerate(zip(batch["input_ids"].tolist(), batch["labels"].tolist(), strict=True)):
        positions = tuple(position for position, label in enumerate(labels[1:]) if label != IGNORE_INDEX)
        if positions:
            targets = tuple(labels[position + 1] for position in positions)
            rows.append(Row(tuple(ids[: positions[-1] + 1]), positions, targets, index))
    return rows


def _packed(rows: list[Row]) -> MicroBatch:
    packed = pack(rows)
    return MicroBatch(
        inputs={"input_ids": packed.input_ids, "position_ids": packed.position_ids},
        label_slots=packed.label_slots,
        targets=torch.tensor([target for row in rows for target in row.targets]),
        label_rows=torch.tensor([row.index for row in rows for _ in row.targets]),
        tokens=packed.input_ids.numel(),
        layout=packed.layout,
    )


def _padded(
    batch: Batch,
    rows: list[int],
    width: int,
    target_width: int,
    decoder_inputs: Callable[[torch.Tensor], torch.Tensor] | None,
) -> MicroBatch:
    inputs = {
        "input_ids": batch["input_ids"][rows, :width],
        "attention_mask": _mask(batch)[rows, :width].long(),
    }
    if decoder_inputs is None:
        targets = torch.nn.functional.pad(batch["labels"][rows, 1:width], (0, 1), value=IGNORE_INDEX)
    else:
        targets = batch["labels"][rows, :target_width]
        inputs["decoder_input_ids"] = decoder_inputs(targets)
    slots = (targets != IGNORE_INDEX).flatten().nonzero().flatten()
    return MicroBatch(
        inputs=inputs,
        label_slots=slots,
        targets=targets.flatten()[slots],
        label_rows=torch.tensor(rows)[slots.cpu() // targets.shape[1]],
        tokens=len(rows) * (width + target_width),
    )
