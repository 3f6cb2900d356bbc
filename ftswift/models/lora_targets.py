"""Chooses the modules and parameters that get an adapter, from the flags or from a saved adapter's config."""

import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Self

from torch import nn
from transformers.pytorch_utils import Conv1D

from ftswift.arguments.model import LoraOptions
from ftswift.models.classifier import is_classifier, without_head
from ftswift.models.experts import routers, stacked_experts
from ftswift.utils.errors import InputError
from ftswift_backends.base import full_shape

logger = logging.getLogger(__name__)

ALL_LINEAR = "all-linear"
# The names that each expert's layers have in model cards and on disk, with the stacked parameter that holds them.
STACKED_AS = {
    **dict.fromkeys(("gate_proj", "up_proj", "w1", "w3"), "gate_up_proj"),
    "w2": "down_proj",
}


@dataclass(frozen=True, kw_only=True)
class LoraTargets:
    """The fields of PEFT's `LoraConfig` that say where the adapter goes."""

    target_modules: list[str] | str | None = None
    target_parameters: list[str] | None = None
    exclude_modules: list[str] | str | None = None
    layers_to_transform: list[int] | int | None = None
    layers_pattern: list[str] | str | None = None
    rank_pattern: dict[str, int] = field(default_factory=dict)
    alpha_pattern: dict[str, float] = field(default_factory=dict)

    @classmethod
    def from_saved(cls, config: Mapping[str, Any]) -> Self:
        """Takes them from an `adapter_config.json`."""
        saved: dict[str, Any] = {each.name: config.get(each.name) for each in fields(cls)}
        return cls(**{name: value for name, value in saved.items() if value or value == 0})

    @classmethod
    def from_options(cls, model: Any, options: LoraOptions, excluded: str | None) -> Self:
        """Resolves the flags against the model. `excluded` is a pattern of modules that get no LoRA."""
        named = [name for name in options.lora_target_modules if name.lower() not in ("all", ALL_LINEAR)]
        experts = stacked_experts(model)
        modules: list[str] = []
        parameters: list[str] = []
        for target in named:
            own_modules, own_parameters = _find_named(model, target, experts)
            modules, parameters = modules + own_modules, parameters + own_parameters
        if len(named) < len(options.lora_target_modules) or not named:
            left_out = [*routers(model), *mamba_outputs(model)]
            modules += [name for name in linear_layers(model) if not _is_within(name, left_out)]
            parameters += experts
        if options.target_parameters:
            parameters = _find_parameters(model, options.target_parameters)

        def is_excluded(module: str) -> bool:
            return bool(excluded and re.fullmatch(excluded, module))

        modules = [name for name in modules if not _is_within(name, options.lora_modules_to_save)]
        parameters = [
            name
            for name in parameters
            if not (_is_within(name, options.lora_modules_to_save) or is_excluded(name.rpartition(".")[0]))
        ]
        if parameters and (flag := _flag_for_layers_only(options)):
            if not modules:
                raise InputError(f"PEFT cannot apply {flag} to stacked experts or other bare parameters; drop it.")
            logger.warning("PEFT cannot apply %s to %s, which get no adapter.", flag, describe_parameters(parameters))
            parameters = []
        return cls(
            target_modules=_shorten(modules, [name for name, _ in model.named_modules()], to_leaves=not experts),
            target_parameters=_shorten(parameters, [name for name, _ in model.named_parameters()]) or None,
            exclude_modules=excluded if any(map(is_excluded, modules)) else None,  # or PEFT would warn of it
        )


def target_names(model: Any, options: LoraOptions) -> tuple[str, ...]:
    """Returns `--lora_target_modules`, or the whole names of the layers and experts that `--target_regex` matches."""
    if options.target_regex is None:
        return options.lora_target_modules
    layers = [name for name, module in model.named_modules() if isinstance(module, nn.Linear | nn.Embedding | Conv1D)]
    found = tuple(name for name in [*layers, *stacked_experts(model)] if re.fullmatch(options.target_regex, name))
    if not found:
        raise InputError(f"--target_regex matches no layer's whole name. They are like {', '.join(layers[1:3])}.")
    return found


def is_named(name: str, targets: Iterable[str]) -> bool:
    """Tells whether a dotted name ends with one of the targets, as PEFT matches them."""
    return any(name == target or name.endswith(f".{target}") for target in targets)


def describe_parameters(names: Iterable[str]) -> str:
    """Lists targeted parameters for a message, as in `experts.down_proj and experts.gate_up_proj`."""
    return " and ".join(sorted({".".join(name.split(".")[-2:]) for name in names}))


def linear_layers(model: Any) -> list[str]:
    """Returns the names of all linear layers but the LM head, or a classifier's."""
    head = model.get_output_embeddings()
    names = [
        name for name, layer in model.named_modules() if isinstance(layer, nn.Linear | Conv1D) and layer is not head
    ]
    return without_head(names) if is_classifier(model) else names


def mamba_outputs(model: nn.Module) -> list[str]:
    """Lists the `out_proj` layers of Mamba's mixers, which are known by their state-space parameters A and D.

    Its kernels read their weights directly, bypassing an adapter, so PEFT rejects them.
    """
    mixers = [name for name, module in model.named_modules() if hasattr(module, "A_log") and hasattr(module, "D")]
    return [f"{name}.out_proj" for name in mixers]


def no_such_module(model: Any, target: str, flag: str) -> InputError:
    """Returns the error for a name that matches nothing. PEFT complains only when no name at all matches."""
    choices = ", ".join(sorted({name.rpartition(".")[2] for name in linear_layers(model)}))
    return InputError(f"--{flag}: the model has no {target!r}. Its linear layers are {choices}.")


def _find_named(model: Any, target: str, experts: Sequence[str]) -> tuple[list[str], list[str]]:
    """Returns the modules and the parameters that one word of `--lora_target_modules` stands for."""
    path, dot, leaf = target.rpartition(".")
    parameters = [name for name in experts if is_named(name, [target, path + dot + STACKED_AS.get(leaf, leaf)])]
    modules, gates = [], routers(model)
    for name, module in model.named_modules():
        if not is_named(name, [target]):
            continue
        if name.rpartition(".")[2] == "experts" or (name in gates and not isinstance(module, nn.Linear)):
            modules += [f"{name}.{inner}" for inner, each in module.named_modules() if isinstance(each, nn.Linear)]
            parameters += [each for each in experts if each.startswith(f"{name}.")]
            parameters += [f"{name}.weight"] * (name in gates and hasattr(module, "weight"))
        else:
            modules.append(name)
    if not (modules or parameters):
        raise no_such_module(model, target, "lora_target_modules")
    return modules, parameters


def _find_parameters(model: Any, targets: Sequence[str]) -> list[str]:
    if [target.lower() for target in targets] == ["none"]:
        return []
    layers = {name for name, module in model.named_modules() if isinstance(module, nn.Linear | nn.Embedding | Conv1D)}
    bare = [
        name
        for name, parameter in model.named_parameters()
        if len(full_shape(parameter)) in (2, 3) and name.rpartition(".")[0] not in layers
    ]
    for target in targets:
        if not any(is_named(name, [target]) for name in bare):
            raise InputError(
                f"--target_parameters: outside its layers, the model has no matrix {target!r}"
                + (f", only {describe_parameters(bare)}" if bare else "")
                + ". Name a layer with --lora_target_modules."
            )
    return [name for name in bare if is_named(name, targets)]


def _flag_for_layers_only(options: LoraOptions) -> str | None:
    if options.use_dora:
        return "--use_dora"
    is_plain = options.init_lora_weights.lower() in ("true", "gaussian")
    return None if is_plain else f"--init_lora_weights {options.init_lora_weights}"


def _is_within(name: str, modules: Iterable[str]) -> bool:
    return any(f".{module}." in f".{name}." for module in modules)


def _shorten(chosen: Sequence[str], names: Sequence[str], *, to_leaves: bool = False) -> list[str]:
    """Returns the layers' own names, or else their names from inside a block on, if those match nothing more.

    In a mixture, PEFT would take an own name such as `gate_proj` to mean the experts too.
    """
    for prefix in [r"^.*\."] * to_leaves + [r"^.*?\.\d+\."]:
        short = {re.sub(prefix, "", name) for name in chosen}
        suffixes = tuple(f".{name}" for name in short)
        if {name for name in names if f".{name}".endswith(suffixes)} == set(chosen):
            return sorted(short)
    return sorted(set(chosen))
