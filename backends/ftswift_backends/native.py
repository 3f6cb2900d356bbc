"""torch.distributed's own engines."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor, distribute_tensor

from ftswift_backends.base import Backend
from ftswift_backends.layers import repeated_layers
from ftswift_backends.ranks import Ranks


class DdpBackend(Backend):
    """accelerate wraps the model, and each rank holds all of it."""

    name = "DDP"


class FsdpBackend(Backend):
    """Shards the model itself, because on a CPU accelerate would run DDP in its place."""

    name = "FSDP2"
    manages_state = shards_weights = needs_lockstep = True

    def __init__(self, device: torch.device, ranks: Ranks, shard_group_size: int | None = None) -> None:
        super().__init__(device, ranks)
        self._shard_group_size = shard_group_size or ranks.size

    @property
    def loading_device(self) -> None:
        return None

    def place(self, model: Any, training_arguments: Any) -> nn.Module:
        return self._shard(model)

    def _shard(self, model: Any) -> nn.Module:
        """Moves a layer at a time from main memory, so the model need not fit on one device."""
        if any(isinstance(module, FSDPModule) for module in model.modules()):
            return model
        copies = self.ranks.size // self._shard_group_size
        sizes = (
            {"copies": copies, "shards": self._shard_group_size} if copies > 1 else {"shards": self._shard_group_size}
        )
        mesh = init_device_mesh(self.device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
        # The root keeps the embedding and head, so the loss can call the head as often as it likes.
        for module in (*reversed(repeated_layers(model)), model):
            fully_shard(module, mesh=mesh, reshard_after_forward=True)
        if hasattr(model, "generate"):
            register_fsdp_forward_method(model, "generate")
        return model

    def wrap(self, model: nn.Module, accelerator: Any) -> None:
        self._shard(model)
        # This adds autocast, and marks the model so that accelerate adds no DDP.
        accelerator.prepare_model(model, device_placement=False, evaluation_mode=True)

    def accumulate(self, model: nn.Module, accelerator: Any, *, last: bool) -> AbstractContextManager[Any]:
        return nullcontext()  # without a reduction after each pass, gradients would stay whole

    def full_tensor(self, tensor: Tensor, like: Tensor | None = None) -> Tensor:
        return tensor.full_tensor().detach() if isinstance(tensor, DTensor) else tensor.detach()

    def shard_like(self, value: Tensor, like: Tensor) -> Tensor:
        value = super().shard_like(value, like)
        if not isinstance(like, DTensor):
            return value
        return distribute_tensor(value, like.device_mesh, like.placements, src_data_rank=None)


class AccelerateFsdpBackend(FsdpBackend):
    """FSDP2 as a user's `fsdp_config` sets it up, which may make the head a unit of its own."""

    single_head_call = True

    def wrap(self, model: nn.Module, accelerator: Any) -> None:
        """accelerate does."""

    def forward_only(self, model: nn.Module) -> AbstractContextManager[nn.Module]:
        return _resharding(model)


@contextmanager
def _resharding(model: nn.Module) -> Iterator[nn.Module]:
    """Without a backward pass, the root's weights would stay whole, and a load would miss the shards."""
    yield model
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
