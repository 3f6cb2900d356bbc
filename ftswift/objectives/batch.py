"""`StepBatch`: padded rows as an objective sees them, with their groups and extra columns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor

from ftswift.data.collation import COLUMNS, GROUP_IDS
from ftswift.data.templates.encoder import IGNORE_INDEX
from ftswift.fast.batching import TEXT_INPUTS
from ftswift.fast.transfer import to_device
from ftswift.utils.errors import InputError


@dataclass(frozen=True, kw_only=True)
class StepBatch:
    """A batch of padded rows. `batch[name]` gives a model input or an extra.

    Rows with the same group id, such as a preference pair, always share a micro-batch and keep their order.
    """

    inputs: Mapping[str, Any]
    """What the model takes: `input_ids`, `attention_mask`, `labels` and any image inputs."""
    label_mask: Tensor
    """Shaped like `labels`: true where a label is predicted."""
    group_ids: Tensor
    """(rows,). Without groups, each row is its own."""
    extras: Mapping[str, Any] = field(default_factory=dict)
    """Tensors or lists with one item for each row: the data's extra columns, and what `prepare` added."""
    training: bool = True
    """False during validation."""

    @classmethod
    def from_collated(cls, batch: Any, columns: Sequence[str] = (), *, causal: bool, training: bool = True) -> Self:
        """Separates a collator's output into model inputs and extras, with the text on the host."""
        missing = [name for name in ("input_ids", "labels") if not (isinstance(batch, Mapping) and name in batch)]
        missing = missing or [name for name in columns if name not in batch and name not in batch.get(COLUMNS, ())]
        if missing:
            raise InputError(f"The objective needs {missing[0]!r} in every batch. Have the data collator return it.")
        inputs = {name: value.cpu() if name in TEXT_INPUTS else value for name, value in batch.items()}
        extras = {**inputs.pop(COLUMNS, {}), **{name: inputs.pop(name) for name in columns if name in inputs}}
        label_mask = inputs["labels"] != IGNORE_INDEX
        if causal:  # no position predicts the first token
            label_mask[:, 0] = False
        group_ids = torch.as_tensor(inputs.pop(GROUP_IDS, range(len(label_mask)))).cpu()
        if group_ids.shape != label_mask.shape[:1]:
            raise InputError(f"{GROUP_IDS} must have one number for each of the batch's {len(label_mask)} rows.")
        return cls(inputs=inputs, label_mask=label_mask, group_ids=group_ids, training=training).with_extras(**extras)

    def __getitem__(self, name: str) -> Any:
        return self.inputs[name] if name in self.inputs else self.extras[name]

    def __len__(self) -> int:
        return len(self.label_mask)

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
            has_rows = value.ndim > 0 if isinstance(value, Tensor) else isinstance(value, list | tuple)
            if not has_rows or len(value) != len(self):
                raise InputError(f"{name!r} must be a tensor or list with one item for each of the {len(self)} rows.")
        return replace(self, extras={**self.extras, **extras})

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
            label_mask=pick(self.label_mask),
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
            label_mask=move(self.label_mask),
            group_ids=move(self.group_ids),
            extras={name: move(value) for name, value in self.extras.items()},
        )
