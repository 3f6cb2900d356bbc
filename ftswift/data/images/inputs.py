"""The tensors of a batch's images and videos, each concatenated along its first axis.

Beside each goes a tensor of every item's length in it, so that a batch can be split without knowing the model.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

ModelInputs = dict[str, Tensor]

LENGTHS = "media_lengths."
TOKEN_COUNTS = f"{LENGTHS}tokens"
"""How many of the batch's image or video tokens each item fills."""


def with_lengths(tensors: ModelInputs, tokens: int) -> ModelInputs:
    """Returns one image's or video's tensors with their lengths."""
    lengths = {f"{LENGTHS}{name}": torch.tensor([len(tensor)]) for name, tensor in tensors.items()}
    return tensors | lengths | {TOKEN_COUNTS: torch.tensor([tokens])}


def without_lengths(batch: Any) -> Any:
    """Returns a batch as its model takes it."""
    if not (isinstance(batch, dict) and TOKEN_COUNTS in batch):
        return batch
    return {name: value for name, value in batch.items() if not name.startswith(LENGTHS)}


def media_names(batch: Mapping[str, Any]) -> list[str]:
    """Returns the names of a batch's image and video tensors."""
    return [name for name in batch if f"{LENGTHS}{name}" in batch]


def concat_inputs(items: Sequence[ModelInputs]) -> ModelInputs:
    """Joins several items. As in a processor's own batch, smaller ones are padded with zeros on their other axes."""
    joined = {TOKEN_COUNTS: torch.cat([item[TOKEN_COUNTS] for item in items])} if items else {}
    for name in dict.fromkeys(name for item in items for name in media_names(item)):
        tensors = [item[name] for item in items if name in item]
        shape = [max(sizes) for sizes in zip(*(tensor.shape[1:] for tensor in tensors), strict=True)]
        joined[name] = torch.cat([_padded(tensor, shape) for tensor in tensors])
        joined[f"{LENGTHS}{name}"] = torch.tensor([len(item.get(name, ())) for item in items])
    return joined


def select_items(batch: Mapping[str, Tensor], indices: Sequence[int]) -> ModelInputs:
    """Returns the tensors of those of a batch's items, in that order."""
    parts = {name: batch[name].split(batch[f"{LENGTHS}{name}"].tolist()) for name in media_names(batch)}
    chosen = ({name: each[index] for name, each in parts.items() if len(each[index])} for index in indices)
    return concat_inputs(
        [with_lengths(item, int(batch[TOKEN_COUNTS][index])) for index, item in zip(indices, chosen, strict=True)]
    )


def _padded(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    missing = [wanted - size for wanted, size in zip(shape, tensor.shape[1:], strict=True)]
    return (
        nn.functional.pad(tensor, [end for count in reversed(missing) for end in (0, count)])
        if any(missing)
        else tensor
    )
