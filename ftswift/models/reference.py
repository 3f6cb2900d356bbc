"""Using a PEFT model's frozen base as the reference model of a preference or RL loss."""

from collections.abc import Iterator
from contextlib import contextmanager

from peft import PeftModel
from torch import nn

from ftswift.storage.adapter_config import init_changes_base
from ftswift.utils.errors import InputError


@contextmanager
def as_reference_model(model: nn.Module) -> Iterator[None]:
    """Switches the adapter off for a block. It refuses a model that would not then be the unchanged base."""
    if reason := _why_no_reference(model):
        raise InputError(
            f"logprobs(reference=True) switches the adapter off, and {reason}. "
            "Compute the reference's log-probabilities beforehand, and pass them as a column."
        )
    peft_model: PeftModel = model
    requires_grad = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    try:
        with peft_model.disable_adapter():
            yield
    finally:
        for parameter, before in requires_grad:  # PEFT makes the whole adapter trainable as it switches it back on
            parameter.requires_grad_(before)


def disable_dropout(model: nn.Module) -> None:
    """Sets every dropout rate to 0, so that the policy differs from its reference only by training."""
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        for name, rate in vars(module).items():
            if name.endswith("dropout") and isinstance(rate, float):
                setattr(module, name, 0.0)


def _why_no_reference(model: nn.Module) -> str | None:
    if not isinstance(model, PeftModel):
        return "this model has none"
    for config in model.peft_config.values():
        if init_changes_base(settings := vars(config)):
            return f"init_lora_weights={settings['init_lora_weights']!r} has changed the base model's weights"
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and not model.peft_config.keys() & name.split("."):
            return f"{name} trains outside it, so the reference would drift"
    return None
