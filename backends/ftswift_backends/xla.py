"""The torch_xla engine, with one process for all devices (SPMD)."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.spmd as spmd
import torch_xla.runtime as runtime
from torch import Tensor, nn
from torch_xla.utils.checkpoint import checkpoint
from typing_extensions import override

from ftswift_backends import host_memory
from ftswift_backends.base import SINGLE_PROCESS, Backend, LoadLayer
from ftswift_backends.errors import BackendError
from ftswift_backends.ranks import Ranks
from ftswift_backends.shards import LocalShard, ShardReader

COPIES, SHARDS = "copies", "shards"


def start_xla(shard_group_size: int | None) -> "XlaBackend":
    """Checks XLA's devices, turns SPMD on if there are several, and returns the backend."""
    devices = runtime.global_runtime_device_count()
    if shard_group_size != 1 and (devices == 1 or devices % (shard_group_size or devices)):
        raise BackendError(f"XLA has {devices} device(s). FSDP needs several, and --fsdp_num must divide them.")
    if runtime.addressable_runtime_device_count() < devices:
        raise BackendError("--backend xla runs on one host; this job's devices are on several.")
    if devices > 1 and not runtime.is_spmd():
        runtime.use_spmd()
    return XlaBackend(SINGLE_PROCESS, shard_group_size or devices)


class XlaBackend(Backend):
    """Runs training on XLA devices, optionally sharding the weights over groups of `shard_group_size`."""

    name = "XLA"
    manages_state = is_lazy = True

    def __init__(self, ranks: Ranks = SINGLE_PROCESS, shard_group_size: int = 1) -> None:
        super().__init__(torch_xla.device(), ranks)
        self._shard_group_size, self._mesh = shard_group_size, None
        if runtime.is_spmd():
            count = runtime.global_runtime_device_count()
            self._mesh = spmd.Mesh(np.arange(count), (count // shard_group_size, shard_group_size), (COPIES, SHARDS))

    @property
    @override
    def devices(self) -> int:
        return int(self._mesh.size()) if self._mesh else self.ranks.size

    @property
    @override
    def loading_device(self) -> None:
        return None  # so that an adapter draws the same numbers as on a CPU

    @override
    def describe(self) -> str:
        sharded = f", sharded over {self._shard_group_size}" * (self._shard_group_size > 1)
        return f"{self.devices} x {runtime.device_type()} ({self.name}{sharded})"

    @override
    def preferred_dtype(self) -> torch.dtype:
        return torch.float32 if runtime.device_type() == "CPU" else torch.bfloat16

    @override
    def training_fields(self) -> dict[str, Any]:
        return {"optim": "adamw_torch"}  # the default is fused, for which XLA has no kernel

    @override
    def place(self, model: Any, training_args: Any, load_layer: LoadLayer) -> nn.Module:
        """Moves and shards each weight once: `to` alone would give each user of a tied weight its own copy."""
        moved = {
            weight: nn.Parameter(self._shard(weight.detach().to(self.device)), weight.requires_grad)
            for weight in model.parameters()
        }
        for module in model.modules():
            for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
                module.register_parameter(name, moved[weight])
        return model.to(self.device)

    @override
    def wrap(self, model: nn.Module, accelerator: Any) -> nn.Module | None:
        self._use_xla_checkpointing(model)
        return None

    @override
    def peak_memory(self) -> int:
        if self._mesh or runtime.device_type() == "CPU":
            return host_memory.process_peak()
        return xm.get_memory_info(self.device)["peak_bytes_used"]

    @override
    def host_loader(self, loader: Any) -> Any:
        return _HostLoader(loader.dataloader, self.device) if hasattr(loader, "dataloader") else loader

    @override
    def shard_batch(self, inputs: Any) -> None:
        for tensor in inputs.values() if self._mesh and isinstance(inputs, Mapping) else ():
            if isinstance(tensor, Tensor) and tensor.ndim and len(tensor) % self.devices == 0:
                spmd.mark_sharding(tensor, self._mesh, ((COPIES, SHARDS), *[None] * (tensor.ndim - 1)))

    @override
    @contextmanager
    def accumulate(self, model: nn.Module, accelerator: Any, *, last: bool) -> Iterator[None]:
        with self.forward_only(model):
            yield

    @override
    @contextmanager
    def forward_only(self, model: nn.Module) -> Iterator[nn.Module]:
        """Makes the pass a graph of its own, so that it compiles once for each shape, whatever surrounds it."""
        torch_xla.sync()
        yield model
        torch_xla.sync()

    @override
    def clip_gradients(self, accelerator: Any, max_norm: float) -> Tensor | None:
        torch_xla.sync()  # or the update would compile again for each state of the running sums
        return None

    @override
    def end_step(self) -> None:
        torch_xla.sync()

    @override
    def keep_on_main(self, tensor: Tensor) -> Tensor | None:
        """Joins a sharded tensor in main memory: `cpu` would compile a program to do so, at every call."""
        if not (self._mesh and "devices=" in _sharding_spec(tensor)):
            return super().keep_on_main(tensor)
        joined = torch.empty(tensor.shape, dtype=tensor.dtype)
        for shard in spmd.XLAShardedTensor(tensor).local_shards:
            if shard.indices is ...:  # a weight that was just loaded is unsharded on each device until the next step
                return shard.data
            region = tuple(shard.indices)
            joined[region] = shard.data[tuple(slice(size) for size in joined[region].shape)]  # without its padding
        return joined

    @override
    def shard_to_save(self, tensor: Tensor, like: Tensor | None = None) -> LocalShard:
        """Gives the main process all of it: a part of an XLA tensor cannot be read without compiling."""
        full = self.full_tensor(tensor, like)
        joined = self.keep_on_main(full)
        return LocalShard(full.shape, 0, torch.empty(0, dtype=full.dtype) if joined is None else joined.reshape(-1))

    @override
    def load_shard(self, tensor: Tensor, stored: ShardReader) -> None:
        self.assign(tensor, stored.read())

    @override
    def shard_like(self, value: Tensor, like: Tensor) -> Tensor:
        return self._shard(value.to(like.device))

    def _use_xla_checkpointing(self, model: nn.Module) -> None:
        """Swaps in XLA's gradient checkpointing: torch's does not know the device, and the compiler would undo it."""
        for module in model.modules():
            if getattr(module, "gradient_checkpointing", False):
                vars(module)["_gradient_checkpointing_func"] = checkpoint

    def _shard(self, tensor: Tensor) -> Tensor:
        if self._mesh and self._shard_group_size > 1 and tensor.ndim and tensor.device.type == "xla":
            spmd.mark_sharding(tensor, self._mesh, (SHARDS, *[None] * (tensor.ndim - 1)))
        return tensor


def _sharding_spec(tensor: Tensor) -> str:
    return spmd.XLAShardedTensor(tensor).sharding_spec if tensor.device.type == "xla" else ""


@dataclass(frozen=True)
class _HostLoader:
    """Stands in for accelerate's loader wrapper, which would send each batch to the device first."""

    dataloader: Any
    device: torch.device

    def __iter__(self) -> Iterator[Any]:
        return iter(self.dataloader)

    def __len__(self) -> int:
        return len(self.dataloader)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.dataloader, name)
