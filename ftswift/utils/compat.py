"""Every difference between the supported versions of transformers, and every private switch of its that we use."""

import dataclasses
import inspect
import logging
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import huggingface_hub.utils
import transformers

from ftswift.utils.secrets import is_secret


@contextmanager
def override_attr(target: Any, name: str, value: Any) -> Iterator[None]:
    """Sets an attribute of one object for the length of a block."""
    before = getattr(target, name, None)
    setattr(target, name, value)
    try:
        yield
    finally:
        setattr(target, name, before)


@contextmanager
def without_tokens(training_args: Any) -> Iterator[None]:
    """Blanks `hub_token`, and any secret field of that kind in a subclass."""
    secrets = [name for name in vars(training_args) if is_secret(name)]
    with ExitStack() as stack:
        for name in secrets:
            stack.enter_context(override_attr(training_args, name, None))
        yield


def unlogged_loss(trainer: Any) -> tuple[float, int]:
    """Returns the sum of the losses since the last log, and that log's step. The Trainer saves neither."""
    return trainer._tr_loss.item(), trainer._globalstep_last_logged


def restore_unlogged_loss(trainer: Any, total: float, last_logged: int) -> None:
    """Puts back what `unlogged_loss` returned."""
    trainer._tr_loss += total
    trainer._total_loss_scalar -= total  # the closing mean is over this process's steps
    trainer._globalstep_last_logged = last_logged


def gradient_checkpointing_field() -> str:
    """Returns the `TrainingArguments` field that turns gradient checkpointing on; its old name now warns."""
    names = {field.name for field in dataclasses.fields(transformers.TrainingArguments)}
    return "activation_checkpointing" if "activation_checkpointing" in names else "gradient_checkpointing"


def cache_argument(model: Any) -> str:
    """Returns the name under which a model's `forward` takes its key-value cache, which transformers 5 has changed."""
    return "cache" if "cache" in inspect.signature(type(model).forward).parameters else "past_key_values"


def wants_gradient_checkpointing(training_args: Any) -> bool:
    """Tells whether the arguments turn gradient checkpointing on."""
    return bool(getattr(training_args, gradient_checkpointing_field()))


def has_gradient_checkpointing(model: Any) -> bool:
    """Tells whether any of the model's layers has gradient checkpointing on."""
    return any(getattr(module, "gradient_checkpointing", False) for module in model.modules())


@contextmanager
def uncompiled(model: Any, wrapped: Any | None) -> Iterator[Any]:
    """Gives the module to call for an engine's wrapper, without a `torch.compile` of the whole model around it."""
    with override_attr(model, "_compiled_call_impl", None):
        yield model if wrapped is None else wrapped._modules.get("_orig_mod", wrapped)


def without_amp_wrapper(model: Any) -> AbstractContextManager[None]:
    """Removes, for a block, the autocast that accelerate wraps a prepared model's `forward` in."""
    own = vars(model).get("_original_forward")
    return nullcontext() if own is None else override_attr(model, "forward", own)


@contextmanager
def loss_weighted(trainer: Any, weight: float) -> Iterator[None]:
    """Makes `Trainer.training_step` multiply the loss by `weight`, and guess nothing about its scale."""
    switch = "loss_is_scaled_for_ga" if hasattr(trainer, "loss_is_scaled_for_ga") else "model_accepts_loss_kwargs"
    divisor = 1 / weight if weight else math.inf
    with override_attr(trainer, switch, False), override_attr(trainer, "current_gradient_accumulation_steps", divisor):
        yield


@contextmanager
def loading_global_batches(trainer: Any, batch_size: int) -> Iterator[None]:
    """Makes a training loader that is built in this block give every rank every batch, of `batch_size` rows."""
    with (
        override_attr(trainer, "_train_batch_size", batch_size),
        override_attr(trainer.args, "per_device_train_batch_size", batch_size),
        override_attr(trainer.accelerator.state, "num_processes", 1),
        override_attr(trainer.accelerator.state, "process_index", 0),
    ):
        yield


def declares_loss_scale(trainer: Any) -> bool:
    """Tells whether the user has told the Trainer how their loss is scaled. Older versions cannot be told."""
    return getattr(trainer, "loss_is_scaled_for_ga", None) is not None


@contextmanager
def without_load_report() -> Iterator[None]:
    """Hides transformers' table of missing and unexpected weights, for a caller that checks those itself."""

    def is_shown(record: logging.LogRecord) -> bool:
        return "LOAD REPORT" not in record.getMessage()

    (logger := logging.getLogger("transformers.modeling_utils")).addFilter(is_shown)
    try:
        yield
    finally:
        logger.removeFilter(is_shown)


@contextmanager
def without_progress_bars() -> Iterator[None]:
    """Hides the bar that transformers draws for every load and save. Its switch also moves the hub client's."""
    switches = transformers.utils.logging
    was_on, hub_was_off = (
        switches.is_progress_bar_enabled(),
        huggingface_hub.utils.are_progress_bars_disabled(),
    )
    if was_on:
        switches.disable_progress_bar()
    try:
        yield
    finally:
        if was_on:
            switches.enable_progress_bar()
        if was_on and hub_was_off:
            huggingface_hub.utils.disable_progress_bars()


def continuous_batching_keeps_attention() -> bool:
    """Tells whether continuous batching can be kept from swapping in a kernel, which it may fetch from the hub."""
    return "auto_switch_to_flash" in {field.name for field in dataclasses.fields(transformers.ContinuousBatchingConfig)}
