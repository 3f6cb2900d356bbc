"""Detects the backend of a Trainer that a user has set up."""

from typing import Any

from transformers.utils import is_torch_xla_available

from ftswift_backends import zero_config
from ftswift_backends.base import Backend
from ftswift_backends.ranks import Ranks

ELEMENTWISE_OPTIMIZERS = ("adamw_torch", "adamw_torch_fused")


def detect_backend(trainer: Any, *, has_own_optimizer: bool) -> Backend:
    """Returns the backend for a Trainer's engine, with the reasons to leave any step or save to the stock Trainer."""
    args = trainer.args
    backend = _detect_engine(
        trainer, Ranks(args.world_size, args.process_index, args.local_process_index, args.ddp_timeout)
    )
    if backend.stock_saves_reason is None and args.world_size > 1 and args.save_on_each_node:
        backend.stock_saves_reason = "save_on_each_node is on"
    is_adamw = args.optim in ELEMENTWISE_OPTIMIZERS and not has_own_optimizer
    if backend.stock_saves_reason is None and backend.needs_lockstep and not is_adamw:
        backend.stock_saves_reason = f"{backend.name} can gather only the state of transformers' own AdamW"
    return backend


def _detect_engine(trainer: Any, ranks: Ranks) -> Backend:
    args, accelerator = trainer.args, trainer.accelerator
    distributed_type, parallelism = accelerator.distributed_type.value, accelerator.parallelism_config
    if (parallelism and parallelism.non_data_parallel_size > 1) or getattr(
        trainer, "is_distributed_loading_by_transformers", 0
    ):
        return _stock_backend(args, "the model or its rows are split in another way than by data")
    if is_torch_xla_available():
        if ranks.size > 1 or args.fsdp:
            return _stock_backend(args, "XLA runs with a process for each device, or with the Trainer's FSDP")
        from ftswift_backends.xla import XlaBackend

        return XlaBackend()
    if distributed_type == "NO" and ranks.size == 1:
        backend = Backend(args.device)
        backend.stock_steps_reason = "the model runs under DataParallel" if args.n_gpu > 1 else None
        return backend
    if trainer.is_deepspeed_enabled:
        return _detect_zero(trainer, ranks)
    from ftswift_backends.native import AccelerateFsdpBackend, DdpBackend, FsdpBackend

    if distributed_type == "FSDP" and accelerator.is_fsdp2:
        return AccelerateFsdpBackend(args.device, ranks)
    if not distributed_type.startswith("MULTI_"):
        return _stock_backend(args, f"the engine is {distributed_type}, not DDP, FSDP2 or ZeRO")
    return FsdpBackend(args.device, ranks) if args.fsdp else DdpBackend(args.device, ranks)


def _detect_zero(trainer: Any, ranks: Ranks) -> Backend:
    from ftswift_backends.zero import ZeroBackend

    config = trainer.accelerator.state.deepspeed_plugin.deepspeed_config
    if reason := zero_config.why_not_portable(config):
        return _stock_backend(trainer.args, f"DeepSpeed's {reason}")
    backend = ZeroBackend(trainer.args.device, ranks, config)
    if block := next((name for name in ("optimizer", "scheduler") if name in config), None):
        backend.stock_saves_reason = f"the {block} block of DeepSpeed's settings replaces the Trainer's own"
    return backend


def _stock_backend(args: Any, reason: str) -> Backend:
    """Leaves steps and saves to the stock Trainer. It acts as a single process, so no call waits for another rank."""
    backend = Backend(args.device)
    backend.stock_steps_reason = backend.stock_saves_reason = reason
    return backend
