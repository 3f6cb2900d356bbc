"""Gathering a full state dict from an engine that shards the weights, and loading one back into it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from ftswift.checkpoint.weights import StateDict, adapter_weights
from ftswift.utils.errors import FtswiftError
from ftswift_backends.base import Backend, full_shape


def gather_full_state_dict(model: nn.Module, backend: Backend) -> StateDict:
    """Returns the weights that a save writes, in the main process's host memory. The other ranks get none."""
    live = model.state_dict(keep_vars=True)
    if isinstance(model, PeftModel):
        wanted = {id(tensor) for tensor in (*adapter_weights(model), *_adapted_tables(model))}
        live = {name: tensor for name, tensor in live.items() if tensor.requires_grad or id(tensor) in wanted}
    gathered: dict[int, Tensor | None] = {}
    for name, tensor in live.items():
        if id(tensor) not in gathered:  # tied weights stay one tensor
            full = backend.full_tensor(tensor)
            if full.shape != full_shape(tensor):
                raise FtswiftError(f"{backend.name} gave {name} as {list(full.shape)}, so nothing is saved.")
            gathered[id(tensor)] = backend.keep_on_main(full)
    return {name: kept for name, tensor in live.items() if (kept := gathered[id(tensor)]) is not None}


@contextmanager
def loading_full_state_dict(model: nn.Module, backend: Backend) -> Iterator[None]:
    """Makes `load_state_dict` take whole tensors. Every rank must load the same ones."""

    def assign(module: nn.Module, state: dict[str, Any], *_: Any) -> None:
        live = module.state_dict(keep_vars=True)
        for name in sorted(state.keys() & live.keys()):
            if state[name].shape != full_shape(live[name]):
                raise RuntimeError(f"{name} is {list(state[name].shape)}, not {list(full_shape(live[name]))}")
            backend.assign(live[name], state[name])
        for name in state.keys() & live.keys():
            state[name] = live[name]  # torch then counts it as loaded, and its own copy changes nothing

    with model.register_load_state_dict_pre_hook(assign):
        yield


def _adapted_tables(model: Any) -> list[Tensor]:
    """PEFT saves these whole beside their adapters."""
    found = [getattr(model, name, lambda: None)() for name in ("get_input_embeddings", "get_output_embeddings")]
    return [weight for table in found if isinstance(table, BaseTunerLayer) for weight in table.parameters()]
