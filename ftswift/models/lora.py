"""Attaches a LoRA adapter, and counts the trainable parameters."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import LoraLayer, ParamWrapper
from peft.utils.constants import DUMMY_TARGET_MODULES
from torch import nn
from transformers.pytorch_utils import Conv1D

from ftswift.arguments.model import LoraOptions
from ftswift.models import pissa
from ftswift.models.classifier import head_unknown_to_peft, is_classifier
from ftswift.models.experts import stacked_experts
from ftswift.models.lora_targets import (
    LoraTargets,
    describe_parameters,
    is_named,
    linear_layers,
    mamba_outputs,
    no_such_module,
)
from ftswift.utils.errors import InputError
from ftswift_backends.base import full_shape

logger = logging.getLogger(__name__)


def attach_lora(
    model: Any,
    options: LoraOptions,
    new_tokens: Sequence[int],
    *,
    excluded: str | None = None,
    adapts: bool = True,
    saved_config: Mapping[str, Any] | None = None,
) -> Any:
    """Returns the model with a LoRA adapter, and with the embedding rows of `new_tokens` trainable.

    `excluded` is a pattern of modules that get no LoRA. With `adapts=False` there are no LoRA layers, and only
    `modules_to_save` and those rows train. An adapter that continues a saved one has the targets in `saved_config`.
    """
    whole_modules = dict.fromkeys([*options.lora_modules_to_save, *head_unknown_to_peft(model)])
    options = replace(options, lora_modules_to_save=tuple(whole_modules))
    if not adapts:
        targets = LoraTargets(target_modules=DUMMY_TARGET_MODULES)
    elif saved_config:
        targets = LoraTargets.from_saved(saved_config)
    else:
        targets = LoraTargets.from_options(model, options, excluded)
    init, has_experts = options.init_lora_weights.lower(), bool(stacked_experts(model))
    for whole in options.lora_modules_to_save:
        if not any(is_named(name, [whole]) for name, _ in model.named_modules()):
            raise no_such_module(model, whole, "lora_modules_to_save")
    _check_quantized_modules(model, options.lora_modules_to_save)
    embeddings = _embedding_names(model)
    if adapted_embeddings := [name for name in embeddings if is_named(name, options.lora_target_modules)]:
        if options.modifies_base_weights:
            raise InputError(
                f"--init_lora_weights {init} cannot adapt {adapted_embeddings[0]}; drop it from the targets."
            )
        if new_tokens:
            raise InputError(f"--new_special_tokens trains rows of {adapted_embeddings[0]}; drop it from the targets.")
    rows = {name: list(new_tokens) for name in embeddings if not is_named(name, options.lora_modules_to_save)}
    if (
        new_tokens
        and len(embeddings) > 1
        and embeddings[0] in rows
        and model.get_input_embeddings().weight is model.get_output_embeddings().weight
    ):
        if embeddings[1] not in rows:
            raise InputError(f"With new tokens, a tied head trains whole only with its embedding; add {embeddings[0]}.")
        del rows[embeddings[1]]  # PEFT gives a tied head the embedding's rows
    config = LoraConfig(
        r=options.lora_rank,
        lora_alpha=options.lora_alpha,
        lora_dropout=0.0 if targets.target_parameters else options.lora_dropout,
        **asdict(targets),
        modules_to_save=list(options.lora_modules_to_save) or None,
        trainable_token_indices=rows if new_tokens and rows else None,
        use_dora=options.use_dora,
        use_rslora=options.use_rslora,
        init_lora_weights=True if init == "true" else init,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        task_type=_task_type(model),
    )
    try:
        adapted = get_peft_model(model, config)
    except (ValueError, TypeError, AttributeError) as error:
        first_sentence = " ".join(str(error).split()).partition(". ")[0].rstrip(".")
        is_brief = isinstance(error, ValueError) and len(first_sentence) <= 300  # some print a whole module
        cause = first_sentence if is_brief else "PEFT cannot adapt a target of this kind"
        advice = "Name plain linear layers with" if options.modifies_base_weights else "Check"
        raise InputError(f"LoRA cannot be attached: {cause}. {advice} --lora_target_modules.") from error
    if has_experts and isinstance(targets.target_modules, list):
        # PEFT shortens a long list to names such as gate_proj, which on loading it would take to mean the experts too.
        config.target_modules = set(targets.target_modules)
    if targets.target_parameters and options.lora_dropout:
        _add_dropout_to_layers(adapted, options.lora_dropout)
    for parameter in adapted.parameters():
        if parameter.requires_grad:  # half precision would round small updates away
            parameter.data = parameter.data.float()
    if options.modifies_base_weights:
        pissa.store_initial_weights(adapted)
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
    return [is_named(name, modules) for name in _embedding_names(model)]


def count_parameters(model: nn.Module) -> tuple[int, int]:
    """Returns the number of trainable parameters and the total number."""
    sizes = [(_size(parameter), parameter.requires_grad) for parameter in model.parameters()]
    return sum(size for size, trains in sizes if trains), sum(size for size, _ in sizes)


def describe_trainable(model: nn.Module) -> str:
    """Summarizes for the log how many parameters train, and which modules have LoRA."""
    trainable, total = count_parameters(model)
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, LoraLayer)}
    adapted = {
        name.replace(".base_layer", "").rpartition(".")[2]
        + (f".{layer.parameter_name}" if isinstance(layer, ParamWrapper) else "")
        for name, layer in layers.items()
    }
    where = f", LoRA on {', '.join(sorted(adapted))}" if adapted else ""
    return f"{trainable:,} of {total:,} parameters ({trainable / total:.2%}){where}"


def warn_if_mostly_unquantized(model: Any) -> None:
    """Warns if bitsandbytes, which takes only linear layers, leaves most of a base model as it is."""
    total = count_parameters(model)[1]
    quantized = sum(_size(model.get_submodule(name).weight) for name in linear_layers(model))
    if quantized < total / 2:
        experts = sum(_size(model.get_parameter(name)) for name in stacked_experts(model))
        logger.warning(
            "%.0f%% of the weights stay unquantized: bitsandbytes takes linear layers, and not the %s.",
            *(100 * (1 - quantized / total), "stacked experts" if experts else "embedding or the LM head"),
        )


def _size(parameter: nn.Parameter) -> int:
    """Counts a parameter's weights. A 4-bit parameter packs several into each element."""
    packed = getattr(parameter, "quant_state", None)
    return full_shape(parameter).numel() if packed is None else packed.shape.numel()


def _add_dropout_to_layers(model: Any, probability: float) -> None:
    """PEFT refuses a config with dropout once it targets a parameter, on loading too. So the config says 0."""
    layers = [
        layer for layer in model.modules() if isinstance(layer, LoraLayer) and not isinstance(layer, ParamWrapper)
    ]
    for layer in layers:
        layer.lora_dropout.update({name: nn.Dropout(probability) for name in layer.lora_dropout})
    logger.info(
        "PEFT cannot apply --lora_dropout to %s, whose adapters train without it.",
        describe_parameters(model.targeted_parameter_names),
    )


def _embedding_names(model: Any) -> list[str]:
    """Returns the module names of the embedding and the LM head. A classifier has only the first."""
    names = {module: name for name, module in model.named_modules()}
    return [
        names[table] for table in (model.get_input_embeddings(), model.get_output_embeddings()) if table is not None
    ]


def _task_type(model: Any) -> str:
    """Returns PEFT's name for the model's task. For a classifier's, PEFT trains the head whole."""
    if is_classifier(model):
        return "SEQ_CLS"
    return "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM"


def _check_quantized_modules(model: Any, modules_to_save: Sequence[str]) -> None:
    if getattr(model, "is_quantized", False) and mamba_outputs(model):
        raise InputError("Mamba's kernels read its weights directly, so it cannot train quantized.")
    for name, module in model.named_modules():
        if is_named(name, modules_to_save) and not all(
            parameter.is_floating_point() and not hasattr(parameter, "quant_state") for parameter in module.parameters()
        ):
            raise InputError(f"--lora_modules_to_save: {name} is quantized, and cannot train whole. Leave it out.")
