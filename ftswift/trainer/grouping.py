"""Steps of like rows, by the `lengths` and `modality_lengths` that a data set supplies."""

from collections.abc import Iterator, Sequence, Sized
from typing import TYPE_CHECKING, Any

import torch
from transformers.trainer_pt_utils import LengthGroupedSampler, get_length_grouped_indices

from ftswift.arguments.trainer import SwiftOptions
from ftswift.utils.errors import InputError

if TYPE_CHECKING:
    from transformers import Trainer as _Trainer
else:
    _Trainer = object


class GroupingMixin(_Trainer):
    _options: SwiftOptions

    def _get_train_sampler(self, train_dataset: Any = None) -> Any:
        data, args = self.train_dataset if train_dataset is None else train_dataset, self.args
        if self._options.group_by_modality_length:
            if (lengths := _supplied(data, "modality_lengths")) is None:
                raise InputError(
                    "group_by_modality_length needs a data set with modality_lengths: each row's length, negative "
                    "for a row without images."
                )
            step_rows = self._train_batch_size * args.gradient_accumulation_steps * self.accelerator.num_processes
            return ModalitySampler(lengths, step_rows, args.seed if args.data_seed is None else args.data_seed)
        if args.train_sampling_strategy == "group_by_length" and (lengths := _supplied(data, "lengths")):
            return LengthGroupedSampler(args.train_batch_size * args.gradient_accumulation_steps, lengths=lengths)
        return super()._get_train_sampler(train_dataset)


class ModalitySampler(torch.utils.data.Sampler[int]):
    """Only the rows that are left over, at an epoch's end, mix. The order depends on the seed and epoch alone."""

    def __init__(self, lengths: Sequence[int], step_rows: int, seed: int) -> None:
        self._lengths, self._step_rows, self._seed, self._epoch = lengths, step_rows, seed, 0

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __len__(self) -> int:
        return len(self._lengths)

    def __iter__(self) -> Iterator[int]:
        generator, size = torch.Generator().manual_seed(self._seed + self._epoch), self._step_rows
        steps, left_over = [], []
        for has_images in (True, False):
            if rows := [row for row, length in enumerate(self._lengths) if (length > 0) == has_images]:
                lengths = [abs(self._lengths[row]) for row in rows]
                rows = [rows[at] for at in get_length_grouped_indices(lengths, size, generator=generator)]
                whole = len(rows) // size * size
                steps += [rows[start : start + size] for start in range(0, whole, size)]
                left_over += rows[whole:]
        for step in torch.randperm(len(steps), generator=generator).tolist():
            yield from steps[step]
        yield from left_over


def _supplied(data: Any, name: str) -> list[int] | None:
    lengths = getattr(data, name, None)
    fits = isinstance(data, Sized) and isinstance(lengths, Sized) and len(lengths) == len(data)
    return [int(length) for length in getattr(data, name)] if fits else None
