"""`StepBatch`: padded rows as an objective sees them, with their groups and extra columns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor

from ftswift.data.collation import COLUMNS, GROUP_IDS
from ftswift.data.constants import IGNORE_INDEX
from ftswift.fast.batching import TEXT_INPUTS
from ftswift.fast.transfer import to_device
from ftswift.utils.errors import InputError


@dataclass(frozen=True, kw_only=True)
class StepBatch:
    """A batch of padded rows. `batch[name]` gives a model input or an extra.

    Rows with the same group id, such as a preference pair, are adjacent, and always share a micro-batch.
    """

    inputs: Mapping[str, Any]
    """What the model takes: `input_ids`, `attention_mask`, `labels` and any image inputs."""
    group_ids: Tensor
    """(rows,). Without groups, each row is its own."""
    extras: Mapping[str, Any] = field(default_factory=dict)
    """Tensors or lists with one item for each row: the data's extra columns, and what `prepare` added."""
    causal: bool
    """Whether position i predicts label i + 1, so that the first label is never predicted."""
    training: bool = True
    """False during validation."""
    totals: Mapping[str, float] = field(default_factory=dict)
    """The objective's `step_totals`, over the whole step. In validation, a step is one batch on each rank."""
    metrics: Mapping[str, Tensor] = field(default_factory=dict)
    """What `prepare` has to log, as `loss` would."""

    @classmethod
    def from_collated(cls, batch: Any, columns: Sequence[str] = (), *, causal: bool, training: bool = True) -> Self:
        """Separates a collator's output into model inputs and extras, with text and extras on the host."""
        missing = [name for name in ("input_ids", "labels") if not (isinstance(batch, Mapping) and name in batch)]
        missing = missing or [name for name in columns if name not in batch and name not in batch.get(COLUMNS, ())]
        if missing:
            raise InputError(f"The objective needs {missing[0]!r} in every batch. Have the data collator return it.")
        inputs = {name: value.cpu() if name in TEXT_INPUTS else value for name, value in batch.items()}
        extras = {**inputs.pop(COLUMNS, {}), **{name: inputs.pop(name) for name in columns if name in inputs}}
        extras = {name: value.cpu() if isinstance(value, Tensor) else value for name, value in extras.items()}
        rows = len(inputs["labels"])
        group_ids = torch.as_tensor(inputs.pop(GROUP_IDS, range(rows))).cpu()
        if group_ids.shape != (rows,):
            raise InputError(f"{GROUP_IDS} must have one number for each of the batch's {rows} rows.")
        if len(group_ids.unique_consecutive()) > len(group_ids.unique()):
            raise InputError(
                f"The rows of a group lie apart in a batch whose {GROUP_IDS} are {group_ids.tolist()}. Make each group "
                "one item of the data set, so that shuffling keeps it together, and flatten the items in the collator."
            )
        return cls(inputs=inputs, group_ids=group_ids, causal=causal, training=training).with_extras(**extras)

    def __getitem__(self, name: str) -> Any:
        if name not in self.inputs and name not in self.extras:
            known = ", ".join([*self.inputs, *self.extras])
            raise InputError(f"The batch has no {name!r}, only {known}. List it in the objective's columns.")
        return self.inputs[name] if name in self.inputs else self.extras[name]

    def __contains__(self, name: str) -> bool:
        return name in self.inputs or name in self.extras

    def __len__(self) -> int:
        return len(self.group_ids)

    @property
    def label_mask(self) -> Tensor:
        """A tensor shaped like `labels` that is true where a label is predicted."""
        mask = self.inputs["labels"] != IGNORE_INDEX
        if self.causal:
            mask[:, 0] = False
        return mask

    @property
    def num_labels(self) -> int:
        """The number of predicted labels."""
        return int(self.label_mask.sum())

    @property
    def num_groups(self) -> int:
        """The number of groups."""
        return len(self.group_ids.unique())

    def with_extras(self, **extras: Any) -> Self:
        """Returns a copy with more extras, each a tensor or list with one item for each row."""
        for name, value in extras.items():
            if name in self.inputs:
                raise InputError(f"{name!r} is an input of the model, so it cannot be an extra. Change it in place.")
            has_rows = value.ndim > 0 if isinstance(value, Tensor) else isinstance(value, list | tuple)
            if not has_rows or len(value) != len(self):
                raise InputError(f"{name!r} must be a tensor or list with one item for each of the {len(self)} rows.")
        return replace(self, extras={**self.extras, **extras})

    def with_labels_only_in(self, rows: Tensor) -> Self:
        """Returns a copy in which the rows outside this boolean mask have no labels, and so need no computing."""
        labels = self.inputs["labels"].masked_fill(~rows.unsqueeze(1), IGNORE_INDEX)
        return replace(self, inputs={**self.inputs, "labels": labels})

    def rows_grouped_with(self, rows: Tensor) -> list[int]:
        """Returns, in order, every row that shares a group with one of `rows`."""
        return torch.isin(self.group_ids, self.group_ids[rows]).nonzero().flatten().tolist()

    def trained_rows(self) -> list[int]:
        """Returns the rows of the groups that have a label. The others count for nothing."""
        return self.rows_grouped_with(self.label_mask.any(1))

    def select(self, rows: Sequence[int]) -> Self:
        """Returns those rows' text and extras. Image inputs are left out, since they are not laid out by row."""
        index = torch.tensor(rows, dtype=torch.long)

        def pick(value: Any) -> Any:
            return value[to_device(index, value.device)] if isinstance(value, Tensor) else [value[row] for row in rows]

        return replace(
            self,
            inputs={name: pick(value) for name, value in self.inputs.items() if name in TEXT_INPUTS},
            group_ids=pick(self.group_ids),
            extras={name: pick(value) for name, value in self.extras.items()},
        )

    def to(self, device: torch.device) -> Self:
        """Returns a copy with its tensors on `device`."""

        def move(value: Any) -> Any:
            return to_device(value, device) if isinstance(value, Tensor) else value

        return replace(
            self,
            inputs={name: move(value) for name, value in self.inputs.items()},
            group_ids=move(self.group_ids),
            extras={name: move(value) for name, value in self.extras.items()},
        )
