"""Attaches a LoRA adapter, and counts the trainable parameters."""

import logging
import re
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from peft.utils.constants import DUMMY_TARGET_MODULES
from torch import nn
from transformers.pytorch_utils import Conv1D

from ftswift.arguments.model import LoraOptions
from ftswift.models import pissa
from ftswift.utils.errors import InputError
from ftswift_backends.base import full_shape

logger = logging.getLogger(__name__)

ALL_LINEAR = "all-linear"


def attach_lora(
    model: Any, options: LoraOptions, new_tokens: Sequence[int], *, excluded: str | None = None, adapts: bool = True
) -> Any:
    """Returns the model with a LoRA adapter, and with the embedding rows of `new_tokens` trainable.

    `excluded` is a pattern of modules that get no LoRA. With `adapts=False` there are no LoRA layers, and only
    `modules_to_save` and those rows train.
    """
    targets, init = _resolve_targets(model, options.lora_target_modules), options.init_lora_weights.lower()
    _require_modules(model, options.lora_modules_to_save, "lora_modules_to_save")
    _check_quantized_modules(model, options.lora_modules_to_save)
    embeddings = _embedding_names(model)
    if adapted_embeddings := [name for name in embeddings if targets != ALL_LINEAR and _is_named(name, targets)]:
        if options.modifies_base_weights:
            raise InputError(
                f"--init_lora_weights {init} cannot adapt {adapted_embeddings[0]}; drop it from the targets."
            )
        if new_tokens:
            raise InputError(f"--new_special_tokens trains rows of {adapted_embeddings[0]}; drop it from the targets.")
    rows = {name: list(new_tokens) for name in embeddings if not _is_named(name, options.lora_modules_to_save)}
    if (
        new_tokens
        and embeddings[0] in rows
        and model.get_input_embeddings().weight is model.get_output_embeddings().weight
    ):
        if embeddings[1] not in rows:
            raise InputError(f"With new tokens, a tied head trains whole only with its embedding; add {embeddings[0]}.")
        del rows[embeddings[1]]  # PEFT gives a tied head the embedding's rows
    if excluded and not (adapts and _excludes_any(model, excluded, targets, options.lora_modules_to_save)):
        excluded = None  # or PEFT would warn of it
    config = LoraConfig(
        r=options.lora_rank,
        lora_alpha=options.lora_alpha,
        lora_dropout=options.lora_dropout,
        target_modules=targets if adapts else DUMMY_TARGET_MODULES,
        exclude_modules=excluded or (_mamba_outputs(model) if targets == ALL_LINEAR else None),
        modules_to_save=list(options.lora_modules_to_save) or None,
        trainable_token_indices=rows if new_tokens and rows else None,
        use_dora=options.use_dora,
        use_rslora=options.use_rslora,
        init_lora_weights=True if init == "true" else init,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        task_type="SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM",
    )
    try:
        adapted = get_peft_model(model, config)
    except (ValueError, TypeError, AttributeError) as error:
        first_sentence = " ".join(str(error).split()).partition(". ")[0].rstrip(".")
        is_brief = isinstance(error, ValueError) and len(first_sentence) <= 300  # some print a whole module
        cause = first_sentence if is_brief else "PEFT cannot adapt a target of this kind"
        advice = "Name plain linear layers with" if options.modifies_base_weights else "Check"
        raise InputError(f"LoRA cannot be attached: {cause}. {advice} --lora_target_modules.") from error
    for parameter in adapted.parameters():
        if parameter.requires_grad:  # half precision would round small updates away
            parameter.data = parameter.data.float()
    if options.modifies_base_weights:
        pissa.store_initial_weights(adapted)
    _warn_about_unadapted_experts(adapted)
    return adapted


@torch.no_grad()
def init_dora_magnitudes(module: nn.Module) -> None:
    """Sets a new DoRA adapter's magnitudes again, for base weights that were read after it was attached."""
    layer: Any
    for layer in module.modules():
        for magnitude in getattr(layer, "lora_magnitude_vector", {}).values():
            weight = layer.get_base_layer().weight
            rows = weight.T if getattr(layer, "fan_in_fan_out", False) else weight.flatten(1)
            magnitude.weight.copy_(torch.linalg.norm(rows, dim=1).view_as(magnitude.weight))


def names_embedding_and_head(model: Any, modules: Sequence[str]) -> list[bool]:
    """Tells whether `modules` name the embedding, and whether they name the LM head."""
    return [_is_named(name, modules) for name in _embedding_names(model)]


def count_parameters(model: nn.Module) -> tuple[int, int]:
    """Returns the number of trainable parameters and the total number."""
    sizes = [(_size(parameter), parameter.requires_grad) for parameter in model.parameters()]
    return sum(size for size, trains in sizes if trains), sum(size for size, _ in sizes)


def describe_trainable(model: nn.Module) -> str:
    """Summarizes for the log how many parameters train, and which modules have LoRA."""
    trainable, total = count_parameters(model)
    adapted = {name.split(".lora_")[0].rpartition(".")[2] for name, _ in model.named_parameters() if ".lora_" in name}
    where = f", LoRA on {', '.join(sorted(adapted - {'base_layer'}))}" if adapted else ""
    return f"{trainable:,} of {total:,} parameters ({trainable / total:.2%}){where}"


def _size(parameter: nn.Parameter) -> int:
    """Counts a parameter's weights. A 4-bit parameter packs several into each element."""
    packed = getattr(parameter, "quant_state", None)
    return full_shape(parameter).numel() if packed is None else packed.shape.numel()


def _resolve_targets(model: Any, requested: tuple[str, ...]) -> str | list[str]:
    named = [name for name in requested if name.lower() not in ("all", ALL_LINEAR)]
    if not named:
        return ALL_LINEAR
    _require_modules(model, named, "lora_target_modules")
    defaults = [name for name in _linear_layers(model) if name not in (_mamba_outputs(model) or ())]
    return named + (defaults if len(named) < len(requested) else [])


def _linear_layers(model: Any) -> list[str]:
    head = model.get_output_embeddings()
    return [
        name for name, layer in model.named_modules() if isinstance(layer, nn.Linear | Conv1D) and layer is not head
    ]


def _excludes_any(model: Any, pattern: str, targets: str | list[str], modules_to_save: Sequence[str]) -> bool:
    names = (
        _linear_layers(model)
        if targets == ALL_LINEAR
        else [n for n, _ in model.named_modules() if _is_named(n, targets)]
    )
    return any(re.fullmatch(pattern, name) and not set(name.split(".")) & set(modules_to_save) for name in names)


def _embedding_names(model: Any) -> list[str]:
    """Returns the module names of the embedding and the LM head."""
    names = {module: name for name, module in model.named_modules()}
    return [names[model.get_input_embeddings()], names[model.get_output_embeddings()]]


def _is_named(name: str, targets: Iterable[str]) -> bool:
    return any(name == target or name.endswith(f".{target}") for target in targets)


def _require_modules(model: Any, targets: Iterable[str], flag: str) -> None:
    """Raises for each target that matches no module. PEFT complains only when none at all matches."""
    for target in targets:
        if not any(_is_named(name, [target]) for name, _ in model.named_modules()):
            choices = ", ".join(sorted({name.rpartition(".")[2] for name in _linear_layers(model)}))
            raise InputError(f"--{flag}: the model has no {target!r}. Its linear layers are {choices}.")


def _check_quantized_modules(model: Any, modules_to_save: Sequence[str]) -> None:
    if getattr(model, "is_quantized", False) and _mamba_outputs(model):
        raise InputError("Mamba's kernels read its weights directly, so it cannot train quantized.")
    for name, module in model.named_modules():
        if _is_named(name, modules_to_save) and not all(
            parameter.is_floating_point() and not hasattr(parameter, "quant_state") for parameter in module.parameters()
        ):
            raise InputError(f"--lora_modules_to_save: {name} is quantized, and cannot train whole. Leave it out.")


def _mamba_outputs(model: nn.Module) -> list[str] | None:
    """Lists the `out_proj` layers of Mamba's mixers, which are known by their state-space parameters A and D.

    Its kernels read their weights directly, bypassing an adapter, so PEFT rejects them.
    """
    mixers = [name for name, module in model.named_modules() if hasattr(module, "A_log") and hasattr(module, "D")]
    return [f"{name}.out_proj" for name in mixers] or None


def _warn_about_unadapted_experts(model: nn.Module) -> None:
    """Warns about experts stored as one stacked tensor: they are not linear layers, so "all linear" misses them."""
    stacked = sum(
        _size(parameter)
        for name, parameter in model.named_parameters()
        if len(full_shape(parameter)) == 3 and "expert" in name and "base_layer" not in name
    )
    if stacked:
        fraction = stacked / count_parameters(model)[1]
        logger.warning("The experts (%.0f%% of the weights) are not linear layers and got no adapter.", 100 * fraction)
