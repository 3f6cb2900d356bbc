"""Deciding before step 1 how a run saves: single or sharded, and in the foreground or the background."""

import logging
import os
import uuid
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from peft import PeftModel
from transformers import PreTrainedModel, TrainerCallback

from ftswift.arguments.saving import ExtraSaveOptions
from ftswift.checkpoint.save.store import CheckpointStore
from ftswift.utils.disk_space import format_size
from ftswift.utils.errors import InputError
from ftswift_backends import host_memory
from ftswift_backends.base import Backend, full_shape
from ftswift_backends.state_sharding import ADAM_BYTES, FP32_BYTES

logger = logging.getLogger(__name__)

# The fractions of free host memory that a save may take. A snapshot stays between saves, and so gets less.
GATHER_FRACTION, SNAPSHOT_FRACTION = 0.8, 0.5


@dataclass(frozen=True, kw_only=True)
class SavePolicy:
    """How the checkpoints of one call of `train` are written."""

    sharded: bool
    in_background: bool
    writes_weights: bool
    """Whether ftswift can write the weights' files itself, and so leave them out of the Trainer's `_save`."""


@dataclass(frozen=True, kw_only=True)
class SaveMemory:
    """The host memory that a save needs, and that this machine has for it, in bytes."""

    state: int
    """All that a checkpoint holds."""
    free: int
    """What is left once training has made its gradients and optimizer state."""
    machine_share: float
    """The fraction of the ranks that are on this machine."""

    @classmethod
    def estimate(cls, model: Any, backend: Backend, *, only_model: bool) -> "SaveMemory":
        """Estimates both, for AdamW. Every rank must call it."""
        ranks, weights = backend.ranks, list(model.parameters())
        trainable = sum(full_shape(weight).numel() for weight in weights if weight.requires_grad)
        frozen = sum(full_shape(each).numel() * each.element_size() for each in weights if not each.requires_grad)
        state = trainable * (FP32_BYTES + ADAM_BYTES * (not only_model)) + frozen * (not isinstance(model, PeftModel))
        local_ranks, sharding = ranks.all_gather(ranks.node).count(ranks.node), backend.state_sharding
        trains_on_host = backend.device.type == "cpu" or sharding.offloads_optimizer
        to_come = trainable * sharding.bytes_per_parameter("cpu") * local_ranks * trains_on_host
        free = max(host_memory.available() - int(to_come), 0)
        return cls(state=state, free=free, machine_share=local_ranks / ranks.size)


def choose_save_policy(
    model: Any,
    options: ExtraSaveOptions,
    backend: Backend,
    store: CheckpointStore,
    memory: SaveMemory,
    *,
    needs_foreground: bool,
) -> SavePolicy:
    """Resolves `--checkpoint_format` and `--async_save`, alike on all ranks.

    `needs_foreground` says that code beyond ftswift's may expect a checkpoint when its save returns.
    """
    ranks, reason = backend.ranks, _why_not_plain_weights(model, options)
    if options.checkpoint_format == "sharded" and reason:
        raise InputError(f"--checkpoint_format sharded cannot be used, since {reason}. Give auto or single.")
    main = ranks.broadcast(memory)
    shortfall = f"a single one needs {format_size(main.state)} of rank 0's memory, and {format_size(main.free)} is free"
    is_too_large = backend.manages_state and ranks.size > 1 and main.state > GATHER_FRACTION * main.free
    sharded = options.checkpoint_format == "sharded" or (
        options.checkpoint_format == "auto" and is_too_large and not reason
    )
    if is_too_large and not sharded:
        cause = f", but {reason}" if reason and options.checkpoint_format == "auto" else ""
        logger.warning("A save may run out of memory. Checkpoints should be sharded, since %s%s.", shortfall, cause)
    if sharded:
        _require_shared_folder(store, backend, f", and {shortfall}" * (options.checkpoint_format == "auto"))
        logger.info("Checkpoints are sharded%s.", f", because {shortfall}" * (options.checkpoint_format == "auto"))

    needed = memory.state * (memory.machine_share if sharded else ranks.is_main_process)
    has_room = all(ranks.all_gather(needed <= SNAPSHOT_FRACTION * memory.free))
    in_background = has_room and not needs_foreground if options.async_save is None else options.async_save
    if options.async_save and not has_room:
        logger.warning(
            "--async_save may run out of host memory: its copy of the state takes over half of what is free."
        )
    elif options.async_save is None and not (has_room or needs_foreground):
        logger.info("Training waits for each save: host memory has no room for a copy of the state.")
    return SavePolicy(sharded=sharded, in_background=in_background, writes_weights=reason is None)


def reads_checkpoints(callbacks: Iterable[Any]) -> bool:
    """Tells whether another package's callback, such as a tracker's, may look for the folder in `on_save`."""
    ignore_it = {"SwanLabCallback"}
    if os.environ.get("WANDB_LOG_MODEL") != "checkpoint":
        ignore_it.add("WandbCallback")
    return any(
        getattr(kind, "on_save", None) is not TrainerCallback.on_save
        and not (kind.__module__.startswith("ftswift.") or kind.__name__ in ignore_it)
        for kind in map(type, callbacks)
    )


def _why_not_plain_weights(model: Any, options: ExtraSaveOptions) -> str | None:
    if isinstance(model, PeftModel) or getattr(model, "peft_config", None):
        return "an adapter is small, and is always saved whole"
    if not isinstance(model, PreTrainedModel) or type(model).save_pretrained is not PreTrainedModel.save_pretrained:
        return "this model does not save with transformers' save_pretrained"
    if getattr(model, "is_quantized", False) or any(weight.is_meta for weight in model.parameters()):
        return "the model is quantized or offloaded"
    return None if options.save_safetensors else "--save_safetensors is false"


def _require_shared_folder(store: CheckpointStore, backend: Backend, shortfall: str) -> None:
    """Has each rank write a file where a save would, and the main process look for them."""
    ranks = backend.ranks
    with ExitStack() as stack:
        with ranks.together():
            if ranks.is_main_process:
                stack.enter_context(store.staging())
        probe = store.staging_folder / ranks.broadcast(uuid.uuid4().hex)
        ranks.on_main_process(probe.mkdir)
        try:
            (probe / str(ranks.rank)).touch()
        except OSError as error:
            logger.debug("Rank %d cannot write in %s: %s", ranks.rank, probe, error)  # the main process reports it
        ranks.all_gather(None)
        missing = ranks.on_main_process(lambda: [n for n in range(ranks.size) if not (probe / str(n)).exists()])
    if missing:
        raise InputError(
            f"Sharded checkpoints need an --output_dir that all ranks share, but rank {missing[0]} cannot write in "
            f"rank 0's{shortfall}. Choose a shared folder, or give --checkpoint_format single."
        )
