"""Loading a model a layer at a time, for an engine that shards each layer before the next is read.

The layers' matrices start as memory that is allocated and never touched, which takes only address space. So the model
looks like any other while it gets its adapter.
"""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from ftswift.models.lora import init_dora_magnitudes
from ftswift.models.vision.parts import ModelParts
from ftswift.models.weight_files import StoredWeights
from ftswift.utils.weight_conversions import WeightConversions
from ftswift_backends.layers import repeated_layers


@dataclass(frozen=True)
class _Unread:
    """The weights, usually one, that some stored tensors are converted into."""

    weights: dict[str, nn.Parameter]
    read: Callable[[], dict[str, Tensor]]


class DeferredWeights:
    """Loads a model without its layers' matrices, and then reads those on demand."""

    def __init__(self, needed_early: Collection[str]) -> None:
        """`needed_early` are the ends of the names of modules that are copied or changed before they are sharded."""
        self._needed_early = tuple(needed_early)
        self._unread: dict[int, _Unread] = {}

    def from_pretrained(self, meta_model: Any, stored: StoredWeights, **settings: Any) -> tuple[Any, dict[str, Any]]:
        """Returns a model like `meta_model`, and transformers' report on its weights."""
        conversions, deferrable = WeightConversions(meta_model, stored), self._deferrable(meta_model)
        state: dict[str, Tensor] = {}
        deferred = []
        for target, stored_names in conversions.sources.items():
            empty = conversions.convert(target, lambda name: _empty_like(stored[name], "meta"))
            if all(name in deferrable and deferrable[name].shape == each.shape for name, each in empty.items()):
                state |= {name: _empty_like(deferrable[name], "cpu") for name in empty}
                deferred.append((target, list(empty)))
            else:
                state |= {name: stored[name].read() for name in stored_names}
        model, report = type(meta_model).from_pretrained(None, config=meta_model.config, state_dict=state, **settings)
        conversions.record_on(model)
        for target, names in deferred:
            read = partial(conversions.convert, target, lambda name: stored[name].read())
            unread = _Unread({name: model.get_parameter(name) for name in names}, read)
            self._unread |= {id(weight): unread for weight in unread.weights.values()}
        return model, report

    @torch.no_grad()
    def read_into(self, module: nn.Module) -> None:
        """Reads those of the module's weights that are still unread."""
        found = [id(weight) for weight in module.parameters() if id(weight) in self._unread]
        for key in found:
            if unread := self._unread.get(key):
                for name, values in unread.read().items():
                    unread.weights[name].copy_(values)
                    del self._unread[id(unread.weights[name])]
        if found:
            init_dora_magnitudes(module)

    def _deferrable(self, model: nn.Module) -> dict[str, Tensor]:
        in_layers = {id(weight) for layer in repeated_layers(model) for weight in layer.parameters()}
        named = list(model.named_parameters(remove_duplicate=False))
        uses, parts = Counter(id(weight) for _, weight in named), ModelParts.of(model)
        return {
            name: weight
            for name, weight in named
            if weight.ndim > 1
            and id(weight) in in_layers
            and uses[id(weight)] == 1
            and parts.part_of(name) != "aligner"
            and not any(path.endswith(self._needed_early) for path in accumulate(name.split("."), "{}.{}".format))
        }


def _empty_like(tensor: Any, device: str) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
