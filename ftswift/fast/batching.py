"""Splitting a padded step batch into micro-batches that fit a token budget."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from ftswift.data.constants import IGNORE_INDEX
from ftswift.fast.packing import Layout, Row, pack, shared_length

Batch = Mapping[str, torch.Tensor]
Item = TypeVar("Item")

TEXT_INPUTS = {"input_ids", "attention_mask", "labels"}
# A split repeats the shared prefix. Within the budget, split only where the repeat is this small a fraction.
TOLERATED_REPEAT = 1 / 16
TOLERATED_PADDING = 1 / 8


@dataclass(frozen=True, kw_only=True)
class MicroBatch:
    """The packed or padded tokens of one forward pass, and where their labels are."""

    inputs: dict[str, torch.Tensor]
    label_slots: torch.Tensor
    """For each label, the position that predicts it, counted through the flattened batch."""
    targets: torch.Tensor
    label_rows: torch.Tensor
    """For each label, its row in the step batch."""
    tokens: int
    groups: int
    """How many groups of rows it holds. A single one cannot be split further."""
    layout: Layout | None = None


@dataclass(frozen=True)
class TokenLimits:
    """How large a micro-batch may be, in tokens."""

    budget: int
    """What memory allows. Only a single row or group may exceed it."""
    target: int
    """What keeps the device busy: more would cost memory and gain no speed."""
    keys_per_token: int | None = None
    """For a kernel that copies a prefix's keys for each row: how many it may hold for each token of the budget."""


def unsupported_batch_reason(batch: Mapping[str, Any], *, is_encoder_decoder: bool) -> str | None:
    """Says why the tuned path cannot replace the model's own forward pass on this batch, if it cannot."""
    if extra := set(batch) - TEXT_INPUTS:
        return f"the batch has other inputs ({', '.join(sorted(extra))})"
    tensors = [batch.get("input_ids"), batch.get("labels"), *batch.values()]
    if not all(isinstance(tensor, torch.Tensor) and tensor.ndim == 2 for tensor in tensors):
        return "the batch is not rows of input_ids and labels"
    mask = _attention_mask(batch)
    if (mask[:, 1:] & ~mask[:, :-1]).any() or not mask[:, 0].all():
        return "the batch is not padded on the right"
    if not is_encoder_decoder and (
        batch["labels"].shape != mask.shape or (batch["labels"][~mask] != IGNORE_INDEX).any()
    ):
        return "the batch has labels outside its tokens"
    return None


def split_packed(
    batch: Batch, limits: TokenLimits, group_ids: Sequence[int] | None = None, *, share_prefixes: bool = True
) -> list[MicroBatch]:
    """Sorts the rows so that shared prefixes are adjacent, and packs them. Rows with one group id stay together."""
    micro_batches: list[list[list[Row]]] = []
    size = keys = 0
    for group in _grouped(((row.index, row) for row in sorted(_labelled_rows(batch, share_prefixes))), group_ids):
        shared = shared_length(micro_batches[-1][-1][-1], group[0]) if micro_batches else 0
        group_keys = sum(len(row.ids) for row in group)
        group_size = group_keys - sum(map(shared_length, group, group[1:]))
        grown = size + group_size - shared
        is_cheap = shared <= limits.target * TOLERATED_REPEAT or grown > limits.target + shared / TOLERATED_REPEAT
        too_many_keys = limits.keys_per_token and keys + group_keys > limits.keys_per_token * limits.budget
        if not micro_batches or grown > limits.budget or too_many_keys or (grown > limits.target and is_cheap):
            micro_batches.append([])
            grown, keys = group_size, 0
        micro_batches[-1].append(group)
        size, keys = grown, keys + group_keys
    return [_packed(groups) for groups in micro_batches]


def split_padded(
    batch: Batch,
    limits: TokenLimits,
    decoder_inputs: Callable[[torch.Tensor], torch.Tensor] | None,
    group_ids: Sequence[int] | None = None,
) -> list[MicroBatch]:
    """Pads rows of similar length together, for models that cannot be packed. Rows with one group id stay together.

    `decoder_inputs` makes an encoder-decoder's decoder inputs from the labels.
    """
    lengths = _attention_mask(batch).sum(1).tolist()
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

    longest_first = sorted(labelled.any(1).nonzero().flatten().tolist(), key=lengths.__getitem__, reverse=True)
    micro_batches: list[tuple[list[int], int]] = []
    for group in _grouped(((row, row) for row in longest_first), group_ids):
        rows, groups = micro_batches.pop() if micro_batches and fits(micro_batches[-1][0] + group) else ([], 0)
        micro_batches.append((rows + group, groups + 1))
    return [_padded(batch, rows, groups, *widths(rows), decoder_inputs) for rows, groups in micro_batches]


def _grouped(items: Iterable[tuple[int, Item]], group_ids: Sequence[int] | None) -> list[list[Item]]:
    """Groups (row index, item) pairs, in the order of each group's first item."""
    groups: dict[int, list[Item]] = {}
    for row, item in items:
        groups.setdefault(row if group_ids is None else group_ids[row], []).append(item)
    return list(groups.values())


def _attention_mask(batch: Batch) -> torch.Tensor:
    return batch.get("attention_mask", torch.ones_like(batch["input_ids"])).bool()


def _labelled_rows(batch: Batch, share_prefixes: bool) -> list[Row]:
    rows = []
    for index, (ids, labels) in enumerate(zip(batch["input_ids"].tolist(), batch["labels"].tolist(), strict=True)):
        positions = tuple(position for position, label in enumerate(labels[1:]) if label != IGNORE_INDEX)
        if positions:
            targets = tuple(labels[position + 1] for position in positions)
            rows.append(Row(tuple(ids[: positions[-1] + 1]), positions, targets, index, share_prefixes))
    return rows


def _packed(groups: list[list[Row]]) -> MicroBatch:
    rows = sorted(row for group in groups for row in group)
    packed = pack(rows)
    return MicroBatch(
        inputs={"input_ids": packed.input_ids, "position_ids": packed.position_ids},
        label_slots=packed.label_slots,
        targets=torch.tensor([target for row in rows for target in row.targets]),
        label_rows=torch.tensor([row.index for row in rows for _ in row.targets]),
        tokens=packed.input_ids.numel(),
        groups=len(groups),
        layout=packed.layout,
    )


def _padded(
    batch: Batch,
    rows: list[int],
    groups: int,
    width: int,
    target_width: int,
    decoder_inputs: Callable[[torch.Tensor], torch.Tensor] | None,
) -> MicroBatch:
    inputs = {
        "input_ids": batch["input_ids"][rows, :width],
        "attention_mask": _attention_mask(batch)[rows, :width].long(),
    }
    if decoder_inputs is None:
        targets = torch.nn.functional.pad(batch["labels"][rows], (0, 1), value=IGNORE_INDEX)[:, 1 : width + 1]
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
        groups=groups,
    )
