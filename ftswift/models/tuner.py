"""Choosing which weights train."""

import logging
import re
from typing import Any

from peft import LoraConfig, get_peft_model
from torch import nn
from transformers.pytorch_utils import Conv1D

from ftswift.arguments.model import TunerOptions
from ftswift.errors import InputError, one_line

logger = logging.getLogger(__name__)

ALL_LINEAR = "all-linear"


def attach_tuner(model: Any, options: TunerOptions) -> Any:
    if options.sft_type == "full":
        return model
    targets = _targets(model, options.lora_target_modules)
    config = LoraConfig(
        r=options.lora_rank,
        lora_alpha=options.lora_alpha,
        lora_dropout=options.lora_dropout,
        target_modules=targets,
        exclude_modules=_mamba_outputs(model) if targets == ALL_LINEAR else None,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        task_type="SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM",
    )
    try:
        adapted = get_peft_model(model, config)
    except ValueError as error:
        raise InputError(f"LoRA cannot be attached: {one_line(error, 160)}. Check --lora_target_modules.") from error
    _report_unadapted_experts(adapted)
    return adapted


def count_parameters(model: nn.Module) -> tuple[int, int]:
    """Trainable, and all."""
    sizes = [(parameter.numel(), parameter.requires_grad) for parameter in model.parameters()]
    return sum(size for size, trains in sizes if trains), sum(size for size, _ in sizes)


def describe_trainable(model: nn.Module) -> str:
    trainable, total = count_parameters(model)
    adapted = {name.split(".lora_")[0].rpartition(".")[2] for name, _ in model.named_parameters() if ".lora_" in name}
    where = f", LoRA on {', '.join(sorted(adapted - {'base_layer'}))}" if adapted else ""
    return f"{trainable:,} of {total:,} parameters ({trainable / total:.2%}){where}"


def _targets(model: Any, asked: tuple[str, ...]) -> str | list[str]:
    named = [name for name in asked if name.lower() not in ("all", ALL_LINEAR)]
    if not named:
        return ALL_LINEAR
    head = model.get_output_embeddings()
    modules = dict(model.named_modules())
    linear = [name for name, module in modules.items() if isinstance(module, nn.Linear | Conv1D) and module is not head]
    for target in named:
        # PEFT complains only when no target at all matches.
        if not any(name == target or name.endswith(f".{target}") for name in modules):
            choices = ", ".join(sorted({name.rpartition(".")[2] for name in linear}))
            raise InputError(f"--lora_target_modules: the model has no {target!r}. Its linear layers are {choices}.")
    return named + (linear if len(named) < len(asked) else [])


def _mamba_outputs(model: nn.Module) -> list[str] | None:
    """Mamba's kernels read `out_proj`'s weight directly, which would bypass an adapter; PEFT refuses it."""
    mixers = [name for name, module in model.named_modules() if re.search("Mamba.*Mixer", type(module).__name__)]
    return [f"{name}.out_proj" for name in mixers] or None


def _report_unadapted_experts(model: nn.Module) -> None:
    """Experts stored as one stacked tensor are not linear layers, so "all linear" can miss them."""
    stacked = sum(
        parameter.numel()
        for name, parameter in model.named_parameters()
        if parameter.ndim == 3 and "expert" in name and "base_layer" not in name
    )
    if stacked:
        share = stacked / count_parameters(model)[1]
        logger.warning("The experts (%.0f%% of the weights) are not linear layers and got no adapter.", 100 * share)
