"""Turning a model's weights into the tensors that `save_pretrained` would store, a layer at a time.

Some models are stored under other names or shapes than they have in memory, such as a mixture's stacked experts.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache, partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from ftswift.models.weight_writer import PlannedTensor
from ftswift.utils.weight_conversions import to_stored_format
from ftswift_backends.base import full_shape

LAYER_PREFIX = re.compile(r".*?\.\d+\.|")


def untied_state_dict(model: Any) -> dict[str, Tensor]:
    """Returns the model's live tensors by name, without the weights that loading ties to another."""
    live, ties = model.state_dict(keep_vars=True), getattr(model, "all_tied_weights_keys", None) or {}
    return {name: tensor for name, tensor in live.items() if live.get(ties.get(name, "")) is not tensor}


def is_converted_when_stored(model: Any) -> bool:
    """Tells whether any weight is stored under another name or in another form."""
    placeholders = {name: torch.empty(full_shape(t), device="meta") for name, t in untied_state_dict(model).items()}
    stored = to_stored_format(model, placeholders)
    return any(stored.get(name) is not placeholder for name, placeholder in placeholders.items())


def plan_stored_tensors(
    model: Any | None, tensors: Mapping[str, Any], read: Callable[[str], Tensor]
) -> list[PlannedTensor]:
    """Plans the stored form of `tensors`, which need only a shape and a dtype; `read` gives one's values.

    Without a `model`, they are stored as they are.
    """

    def convert(state: dict[str, Tensor]) -> dict[str, Tensor]:
        return state if model is None else to_stored_format(model, state)

    @lru_cache(maxsize=1)
    def converted_layer(names: tuple[str, ...]) -> dict[str, Tensor]:
        return convert({name: read(name) for name in names})

    def values(stored_name: str, source: str | None, converted: tuple[str, ...]) -> Iterator[Tensor]:
        yield read(source) if source else converted_layer(converted)[stored_name]

    planned = []
    for _, layer in groupby(tensors, key=lambda name: LAYER_PREFIX.findall(name)[0]):
        inputs = {name: torch.empty(tensors[name].shape, dtype=tensors[name].dtype, device="meta") for name in layer}
        outputs, names_by_id = convert(inputs), {id(placeholder): name for name, placeholder in inputs.items()}
        only_renamed = {names_by_id.get(id(output)) for output in outputs.values()}
        converted = tuple(name for name in inputs if name not in only_renamed)
        for name, output in outputs.items():
            blocks = partial(values, name, names_by_id.get(id(output)), converted)
            planned.append(PlannedTensor(name, tuple(output.shape), output.dtype, blocks))
    return planned
