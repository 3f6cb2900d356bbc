"""The DeepSpeed ZeRO engine. Its state is read and set per parameter, so it writes no checkpoint files of its own."""

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations import deepspeed as integration
from typing_extensions import override

from ftswift_backends import zero_config
from ftswift_backends.base import IMPLEMENTATION_SETTINGS, Backend, State, full_shape
from ftswift_backends.ranks import Ranks
from ftswift_backends.shards import LocalShard, ShardReader
from ftswift_backends.state_sharding import StateSharding

LOSS_SCALE = "loss_scale"


class ZeroBackend(Backend):
    """Runs training under DeepSpeed ZeRO stage 1, 2 or 3."""

    manages_state = needs_lockstep = True

    def __init__(self, device: torch.device, ranks: Ranks, config: zero_config.Config) -> None:
        super().__init__(device, ranks)
        stage, self._config = zero_config.zero_stage(config), config
        self.name = f"DeepSpeed ZeRO-{stage}"
        self.shards_weights = self.single_head_call = stage == 3
        self._groups: list[tuple[dict[str, Any], list[Tensor]]] = []

    @property
    @override
    def state_sharding(self) -> StateSharding:
        return StateSharding.for_zero(self._config, self.devices)

    @property
    @override
    def loading_device(self) -> torch.device | None:
        return None if self.shards_weights else self.device

    @override
    def configure(self, training_args: Any) -> None:
        import deepspeed

        super().configure(training_args)
        if shutil.which("ninja") is None:  # DeepSpeed compiles with the one that it installed beside Python
            os.environ["PATH"] += os.pathsep + str(Path(sys.executable).parent)
        deepspeed.init_distributed(torch.distributed.get_backend(), auto_mpi_discovery=False, verbose=False)

    def wrap(self, model: nn.Module, accelerator: Any) -> None:
        """Gives an adapter the dtype of a base that ZeRO-3 partitioned as it loaded.

        DeepSpeed casts any other model itself. It runs without autocast, and keeps fp32 master weights.
        """
        weights = [weight for weight in model.parameters() if weight.is_floating_point()]
        if dtype := next((weight.dtype for weight in weights if _is_partitioned(weight)), None):
            for weight in weights:
                if not _is_partitioned(weight):
                    weight.data = weight.data.to(dtype)

    @override
    def register_optimizer(self, optimizer: Any) -> None:
        """Records the groups, since DeepSpeed drops empty ones and flattens the parameters of the rest."""
        self._groups = [(group, list(group["params"])) for group in optimizer.param_groups]

    @override
    def parameter_groups(self, optimizer: Any) -> list[dict[str, Any]]:
        return [group | {"params": weights} for group, weights in self._groups] or optimizer.param_groups

    @override
    @contextmanager
    def accumulate(self, model: nn.Module, accelerator: Any, *, last: bool) -> Iterator[None]:
        """Leaves accelerate's sync flag on only for a step's last pass: with it, backward also clips and updates."""
        gradient_state = accelerator.gradient_state
        ends_step = gradient_state.sync_gradients
        gradient_state._set_sync_gradients(ends_step and last)
        try:
            yield
        finally:
            gradient_state._set_sync_gradients(ends_step)

    @override
    def backward(self, loss: Tensor, accelerator: Any) -> None:
        accelerator.backward(loss, scale_wrt_gas=False)

    @override
    def gradient_norm(self, model_wrapped: Any, reported: Tensor | float | None) -> Tensor:
        was_applied = model_wrapped.was_step_applied()
        return torch.tensor(float(model_wrapped.get_global_grad_norm() or 0) if was_applied else torch.inf)

    @override
    def full_tensor(self, tensor: Tensor, like: Tensor | None = None) -> Tensor:
        import deepspeed

        if _has_fp32_master(tensor) and (self.shards_weights or tensor.dtype != torch.float32):
            return deepspeed.utils.safe_get_full_fp32_param(tensor).detach()
        with deepspeed.zero.GatheredParameters([tensor], enabled=_is_partitioned(tensor)):
            return tensor.detach().clone() if _is_partitioned(tensor) else tensor.detach()

    @override
    @torch.no_grad()
    def assign(self, weight: Tensor, value: Tensor) -> None:
        import deepspeed

        with deepspeed.zero.GatheredParameters([weight], modifier_rank=0, enabled=_is_partitioned(weight)):
            weight.data.copy_(value)
        if _has_fp32_master(weight):
            self._set_master_or_state(weight, value, None)

    @override
    @contextmanager
    def loading_weights(self, model_wrapped: Any, accelerator: Any) -> Iterator[None]:
        import deepspeed

        if self.shards_weights and isinstance(model_wrapped, deepspeed.DeepSpeedEngine):
            model_wrapped.empty_partition_cache()
        with _without_partitioning(accelerator.state.deepspeed_plugin):  # of a model loaded for its weights
            yield

    @override
    def loading_unsharded(self, training_args: Any) -> AbstractContextManager[None]:
        return _without_partitioning(training_args.deepspeed_plugin)

    @override
    def shard_to_save(self, tensor: Any, like: Tensor | None = None) -> LocalShard:
        if _has_fp32_master(tensor):
            return self._local_master_or_state(tensor, None)
        if _has_plain_partition(tensor):
            return self._partition(tensor, tensor.ds_tensor)
        return super().shard_to_save(self.full_tensor(tensor))

    @override
    @torch.no_grad()
    def load_shard(self, tensor: Any, stored: ShardReader) -> None:
        partition = self._partition(tensor, tensor.ds_tensor) if _has_plain_partition(tensor) else None
        if _has_fp32_master(tensor):
            stored.read_shard(master := self._local_master_or_state(tensor, None))
            if partition is not None:
                partition.values.copy_(master.values)
        elif partition is not None:
            stored.read_shard(partition)
        else:
            self.assign(tensor, stored.read())

    @override
    def share_loaded_shards(self, model_wrapped: Any) -> None:
        """Under ZeRO-1 and -2 a rank has read only its own master weights, and needs all for its model."""
        import deepspeed

        if not self.shards_weights and isinstance(model_wrapped, deepspeed.DeepSpeedEngine):
            model_wrapped.optimizer.update_lp_params()

    @override
    def optimizer_state(
        self, model_wrapped: Any, optimizer: Any, scheduler: Any, *, sharded: bool = False
    ) -> tuple[State, State]:
        from deepspeed.utils import safe_get_full_optimizer_state

        def collect(weight: Tensor, key: str) -> LocalShard | Tensor | None:
            if sharded:
                return self._local_master_or_state(weight, key)
            return self.keep_on_main(safe_get_full_optimizer_state(weight, key))

        zero = model_wrapped.optimizer
        sample_state: State = next(iter(zero.optimizer.state.values()), {})
        self._link_state(zero)
        first_used = next(group for group, weights in self._groups if weights)
        state: dict[int, State] = {}
        groups = []
        for group, weights in self._groups:
            indices = list(range(len(state), len(state) + len(weights)))
            learning_rates = (
                {} if weights else {key: first_used[key] for key in ("lr", "initial_lr") if key in first_used}
            )
            groups.append(group | learning_rates | {"params": indices})
            for index, weight in zip(indices, weights, strict=True):
                state[index] = {
                    key: collect(weight, key) if _is_elementwise(value) else torch.tensor(float(value))
                    for key, value in sample_state.items()
                }
        saved = {"state": state if sample_state else {}, "param_groups": groups, LOSS_SCALE: float(zero.loss_scale)}
        used = self._used_groups()
        group_indices = [used.index(number) if number in used else 0 for number in range(len(groups))]
        return saved, _select_groups(scheduler.state_dict(), len(used), group_indices)

    @override
    def load_optimizer_state(
        self, model_wrapped: Any, optimizer: Any, scheduler: Any, saved: State, scheduler_state: State
    ) -> None:
        zero = model_wrapped.optimizer
        sample_state: State = next(iter(saved["state"].values()), {})
        self._allocate_state(zero, sample_state)
        for saved_group, (group, weights) in zip(saved["param_groups"], self._groups, strict=True):
            group.update({k: v for k, v in saved_group.items() if k not in ("params", *IMPLEMENTATION_SETTINGS)})
            for index, weight in zip(saved_group["params"], weights, strict=True):
                for key, value in saved["state"].get(index, {}).items():
                    if isinstance(value, ShardReader):
                        value.read_shard(self._local_master_or_state(weight, key))
                    elif _is_elementwise(value):
                        self._set_master_or_state(weight, value, key)
        if model_wrapped.fp16_enabled() and LOSS_SCALE in saved:
            zero.loss_scaler.cur_scale = saved[LOSS_SCALE]
        scheduler.load_state_dict(_select_groups(scheduler_state, len(self._groups), self._used_groups()))

    def _used_groups(self) -> list[int]:
        return [number for number, (_, weights) in enumerate(self._groups) if weights]

    def _allocate_state(self, zero: Any, sample_state: State) -> None:
        """Creates the state to load into, since an optimizer has none before its first step."""
        inner = zero.optimizer
        flat_params = [flat for group in inner.param_groups for flat in group["params"]]
        for flat in zero.fp32_partitioned_groups_flat if self.shards_weights else flat_params:
            step_device = flat.device if inner.param_groups[0].get("fused") else "cpu"
            inner.state[flat] = {
                key: torch.zeros_like(flat)
                if _is_elementwise(value)
                else torch.tensor(float(value), device=step_device)
                for key, value in sample_state.items()
            }
        self._link_state(zero)

    def _link_state(self, zero: Any) -> None:
        """Links each parameter to its state again: ZeRO-1 and -2 do so once, when only the first group has any."""
        if not self.shards_weights:
            zero._hp_optimizer_states_linked = False
            zero._lazy_init_hp_params_optimizer_state()

    def _local_master_or_state(self, weight: Any, key: str | None) -> LocalShard:
        """Returns a view of this rank's part of a weight's fp32 master copy, or of that entry of its state."""
        if self.shards_weights:
            # DeepSpeed's public getter would copy an offloaded partition to the device.
            partition, _ = weight._z3_optimizer._get_fp32_opt_state_partition(weight, True, key)
            return self._partition(weight, partition)
        if (mapping := weight._hp_mapping) is None:
            return LocalShard(weight.shape, 0, torch.empty(0))
        return LocalShard(weight.shape, mapping.lp_fragment_address.start, mapping.get_hp_fragment(key).detach())

    def _partition(self, weight: Tensor, padded: Tensor) -> LocalShard:
        shape, start = full_shape(weight), len(padded) * self.ranks.rank
        return LocalShard(shape, start, padded.detach()[: max(shape.numel() - start, 0)])

    def _set_master_or_state(self, weight: Tensor, value: Tensor, key: str | None) -> None:
        """Sets a weight's fp32 master copy, or with `key` that entry of its optimizer state."""
        from deepspeed import utils

        if value.shape != full_shape(weight):
            raise ValueError(f"a tensor has the shape {list(value.shape)}, not {list(full_shape(weight))}")
        if self.shards_weights:
            # DeepSpeed's own way fails on a size that the ranks do not divide.
            size = -(-value.numel() // self.ranks.size)
            value = value.flatten()[size * self.ranks.rank :][:size]
            value = nn.functional.pad(value, (0, size - len(value)))
        if key is None:
            (utils.safe_set_local_fp32_param if self.shards_weights else utils.safe_set_full_fp32_param)(weight, value)
        elif self.shards_weights:
            utils.safe_set_local_optimizer_state(weight, value, key)
        else:
            utils.safe_set_full_optimizer_state(weight, value, key)


def _is_partitioned(tensor: Tensor) -> bool:
    return hasattr(tensor, "ds_id")


def _has_plain_partition(tensor: Any) -> bool:
    """ZeRO++ may keep a frozen weight's partition quantized."""
    return _is_partitioned(tensor) and tensor.ds_tensor.dtype == tensor.dtype


def _has_fp32_master(tensor: Tensor) -> bool:
    return tensor.requires_grad and (hasattr(tensor, "_z3_optimizer") or hasattr(tensor, "_hp_mapping"))


def _is_elementwise(value: Any) -> bool:
    return isinstance(value, ShardReader) or (isinstance(value, Tensor) and value.ndim > 0)


def _select_groups(scheduler_state: State, groups: int, group_indices: list[int]) -> State:
    """Picks `group_indices` from each list in a scheduler's state that has one entry per group."""
    return {
        key: [value[index] for index in group_indices] if isinstance(value, list) and len(value) == groups else value
        for key, value in scheduler_state.items()
    }


@contextmanager
def _without_partitioning(plugin: Any) -> Iterator[None]:
    """Under ZeRO-3, transformers would partition every model that loads."""
    integration.unset_hf_deepspeed_config()
    try:
        yield
    finally:
        integration.set_hf_deepspeed_config(plugin.hf_ds_config)
