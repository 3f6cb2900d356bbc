"""The engines built into torch.distributed: DDP and FSDP2."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor, distribute_tensor
from typing_extensions import override

from ftswift_backends.base import Backend, LoadLayer
from ftswift_backends.layers import repeated_layers
from ftswift_backends.ranks import Ranks
from ftswift_backends.shards import LocalShard, ShardReader
from ftswift_backends.state_sharding import StateSharding


class DdpBackend(Backend):
    """DDP: accelerate wraps the model, and each rank holds all of it."""

    name = "DDP"


class FsdpBackend(Backend):
    """FSDP2, applied with torch's `fully_shard`: accelerate would give a CPU run DDP, and has no shard groups."""

    name = "FSDP2"
    manages_state = shards_weights = loads_by_layer = needs_lockstep = True

    def __init__(self, device: torch.device, ranks: Ranks, shard_group_size: int | None = None) -> None:
        super().__init__(device, ranks)
        self._shard_group_size = shard_group_size or ranks.size

    @property
    @override
    def state_sharding(self) -> StateSharding:
        return StateSharding(gradients=self._shard_group_size, optimizer=self._shard_group_size)

    @property
    @override
    def loading_device(self) -> None:
        return None

    @override
    def place(self, model: Any, training_args: Any, load_layer: LoadLayer) -> nn.Module:
        return self._shard(model, load_layer)

    def _shard(self, model: Any, load_layer: LoadLayer = lambda module: None) -> nn.Module:
        """Moves a layer at a time from main memory, so the model need not fit on one device."""
        if any(isinstance(module, FSDPModule) for module in model.modules()):
            return model
        replicas = self.ranks.size // self._shard_group_size
        sizes = (
            {"copies": replicas, "shards": self._shard_group_size}
            if replicas > 1
            else {"shards": self._shard_group_size}
        )
        mesh = init_device_mesh(self.device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
        # The root keeps the embedding and LM head, so the loss can call the head once for each chunk.
        for module in (*reversed(repeated_layers(model)), model):
            load_layer(module)
            fully_shard(module, mesh=mesh, reshard_after_forward=True)
        if hasattr(model, "generate"):
            register_fsdp_forward_method(model, "generate")
        return model

    @override
    def wrap(self, model: nn.Module, accelerator: Any) -> None:
        self._shard(model)
        # This adds autocast, and marks the model so that accelerate adds no DDP.
        accelerator.prepare_model(model, device_placement=False, evaluation_mode=True)

    @override
    def accumulate(self, model: nn.Module, accelerator: Any, *, last: bool) -> AbstractContextManager[Any]:
        return nullcontext()  # without a reduction after each pass, gradients would stay unsharded

    @override
    def full_tensor(self, tensor: Tensor, like: Tensor | None = None) -> Tensor:
        return tensor.full_tensor().detach() if isinstance(tensor, DTensor) else tensor.detach()

    @override
    def shard_like(self, value: Tensor, like: Tensor) -> Tensor:
        value = super().shard_like(value, like)
        if not isinstance(like, DTensor):
            return value
        return distribute_tensor(value, like.device_mesh, like.placements, src_data_rank=None)

    @override
    def shard_to_save(self, tensor: Tensor, like: Tensor | None = None) -> LocalShard:
        if not isinstance(tensor, DTensor):
            return super().shard_to_save(tensor)
        mesh = tensor.device_mesh
        copies = (mesh.get_local_rank(0), mesh.size(0)) if mesh.ndim > 1 else (0, 1)
        return _local_rows(tensor).part(*copies)

    @override
    def load_shard(self, tensor: Tensor, stored: ShardReader) -> None:
        if isinstance(tensor, DTensor):
            stored.read_shard(_local_rows(tensor))
        else:
            super().load_shard(tensor, stored)


class AccelerateFsdpBackend(FsdpBackend):
    """FSDP2 as a user's `fsdp_config` sets it up, which may make the LM head a unit of its own."""

    single_head_call = True

    @override
    def wrap(self, model: nn.Module, accelerator: Any) -> None:
        """Does nothing, since accelerate wraps the model."""

    @override
    def forward_only(self, model: nn.Module) -> AbstractContextManager[nn.Module]:
        return _resharding(model)


def _local_rows(tensor: Any) -> LocalShard:
    """FSDP2 deals out a weight's rows as `torch.chunk` does, over the mesh's last dimension."""
    mesh = tensor.device_mesh
    if not tensor.placements[-1].is_shard(0):
        raise RuntimeError(f"A weight is sharded as {tensor.placements}, and only whole rows can be saved in shards.")
    rows = -(-len(tensor) // mesh.size(-1))
    start = mesh.get_local_rank(mesh.ndim - 1) * rows * tensor.shape[1:].numel()
    return LocalShard(tensor.shape, start, tensor.detach().to_local().view(-1))


@contextmanager
def _resharding(model: nn.Module) -> Iterator[nn.Module]:
    """Reshards afterwards: with no backward pass the root's weights stay gathered, and a load would miss the shards."""
    yield model
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
