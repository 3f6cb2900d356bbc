"""Alibaba's TorchAcc: XLA with a process for each device, wrapped by the vendor's library.

Written from its source (AlibabaPAI/torchacc at ffe8c0c). It has never run on the library itself.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torchacc
from torch import Tensor, nn
from torch_xla.distributed.fsdp import XlaFullyShardedDataParallel
from typing_extensions import override

from ftswift_backends import host_memory
from ftswift_backends.base import LoadLayer
from ftswift_backends.layers import repeated_layers
from ftswift_backends.ranks import Ranks
from ftswift_backends.xla import XlaBackend


def process_group_backend_name() -> str:
    """Returns the name of TorchAcc's torch.distributed backend."""
    return torchacc.dist.BACKEND_NAME


class TorchAccBackend(XlaBackend):
    """Runs training through TorchAcc, whose FSDP renames every parameter.

    So the Trainer gets a copy of the model on the meta device, with the usual names and no weights, and this class maps
    each of its parameters to the real shard.
    """

    name = "TorchAcc"

    def __init__(self, ranks: Ranks, shard_group_size: int) -> None:
        super().__init__(ranks, shard_group_size)
        self.shards_weights = self.needs_lockstep = shard_group_size > 1
        self._wrapped: Any = None
        self._shards: dict[Tensor, Tensor] = {}

    @override
    def place(self, model: Any, training_args: Any, load_layer: LoadLayer) -> nn.Module:
        config = torchacc.Config()
        config.compute.bf16 = training_args.bf16
        config.dist.fsdp.size = self._shard_group_size
        config.dist.fsdp.flatten_parameters = False  # or the optimizer's groups would merge
        config.dist.fsdp.wrap_layer_cls = {type(layer).__name__ for layer in repeated_layers(model)}
        if not self.shards_weights:
            self._wrapped = torchacc.accelerate(super().place(model, training_args, load_layer), config=config)
            return model
        meta_parameters = {id(p): nn.Parameter(p.detach().to("meta"), p.requires_grad) for p in model.parameters()}
        meta_model = copy.deepcopy(model, dict(meta_parameters))
        meta_model.hf_device_map = {}  # which keeps the Trainer from moving it
        meta_by_location = {
            (module, name): meta_parameters[id(weight)]
            for module in model.modules()
            for name, weight in module.named_parameters(recurse=False)
        }
        self._wrapped = torchacc.accelerate(model, config=config)
        for unit in self._wrapped.modules():
            if isinstance(unit, XlaFullyShardedDataParallel):
                for (_, module, name), shard in zip(unit.full_param_infos, unit.sharded_params, strict=True):
                    self._shards[meta_by_location[module, name]] = shard
        return meta_model

    @override
    def wrap(self, model: nn.Module, accelerator: Any) -> nn.Module:
        self._use_xla_checkpointing(self._wrapped)
        # Or the first validation would move the meta model to the device.
        accelerator.prepare_model(model, device_placement=False, evaluation_mode=True)
        return self._wrapped

    @override
    def register_optimizer(self, optimizer: Any) -> None:
        for group in optimizer.param_groups:
            group["params"] = [self._shards.get(weight, weight) for weight in group["params"]]

    @override
    def peak_memory(self) -> int:
        return host_memory.process_peak()

    @override
    @contextmanager
    def forward_only(self, model: nn.Module) -> Iterator[nn.Module]:
        with super().forward_only(model):
            yield self._wrapped.train(model.training)

    @override
    def clip_gradients(self, accelerator: Any, max_norm: float) -> Tensor:
        super().clip_gradients(accelerator, max_norm)
        # The wrapper has averaged the gradients. accelerate would average them again, across different shards.
        accelerator.gradient_state.is_xla_gradients_synced = True
        limit = max_norm or torch.inf
        if self.shards_weights:
            root = next(unit for unit in self._wrapped.modules() if isinstance(unit, XlaFullyShardedDataParallel))
            return root.clip_grad_norm_(limit)
        return nn.utils.clip_grad_norm_(self._wrapped.parameters(), limit)

    @override
    def end_step(self) -> None:
        """Runs the pending graph, so that a log reads finished values."""
        torchacc.sync()

    @override
    def full_tensor(self, tensor: Tensor, like: Tensor | None = None) -> Tensor:
        """Joins the shards of the main process's replica of the model."""
        shard = self._shards.get(tensor, tensor)
        if (shape := getattr(shard if like is None else like, "_orig_size", None)) is None or not shard.ndim:
            return shard.detach()
        pieces = self.ranks.all_gather(shard.detach().cpu())[: self._shard_group_size]
        return torch.cat(pieces)[: shape.numel()].view(shape)

    @override
    def shard_like(self, value: Tensor, like: Tensor) -> Tensor:
        if hasattr(like, "_orig_size"):
            piece = value.flatten()[len(like) * (self.ranks.rank % self._shard_group_size) :][: len(like)]
            value = nn.functional.pad(piece, (0, len(like) - len(piece)))
        return value.to(like.device)

    @override
    def assign(self, weight: Tensor, value: Tensor) -> None:
        super().assign(self._shards.get(weight, weight), value)
