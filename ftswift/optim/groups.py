"""Sorts trainable parameters into optimizer groups, by learning rate, weight decay and GaLore settings."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from ftswift.arguments.optimizer import GaLoreConfig, LearningRateOptions
from ftswift.optim import parameter_selection
from ftswift.utils.errors import InputError
from ftswift_backends.base import full_shape

LORA_PLUS_EMBEDDING_LR = 1e-6

ParamGroup = dict[str, Any]


@dataclass(frozen=True)
class _GroupSettings:
    labels: tuple[str, ...]
    lr: float
    weight_decay: float
    extra: Mapping[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return ", ".join(self.labels + ("no decay",) * (not self.weight_decay)) or "default"

    def with_rule(self, label: str, **changes: Any) -> "_GroupSettings":
        return replace(self, labels=(*self.labels, label), **changes)


def parameter_groups(
    model: nn.Module,
    *,
    lr: float,
    weight_decay: float,
    decay_names: Collection[str],
    lr_options: LearningRateOptions,
    galore: GaLoreConfig | None,
) -> list[ParamGroup]:
    """Returns groups that hold each trainable parameter exactly once.

    The first group has the base learning rate `lr`, if any does, since the Trainer logs that group's.
    """
    trainable = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    if not has_custom_groups(model, lr_options, galore):
        # The stock Trainer's two groups, even if one is empty, so that each Trainer can resume the other's checkpoints.
        return [
            {"name": name, "params": [p for n, p in trainable.items() if (n in decay_names) == decays], "lr": lr}
            | {"weight_decay": weight_decay * decays}
            for name, decays in (("default", True), ("no decay", False))
        ]
    settings_by_name = _settings_from_model(model, trainable, lr, weight_decay) or {
        name: _GroupSettings((), lr, weight_decay * (name in decay_names)) for name in trainable
    }
    module_lrs = module_learning_rates(model, trainable, lr_options)
    for name, (label, module_lr) in module_lrs.items():
        settings_by_name[name] = settings_by_name[name].with_rule(label, lr=module_lr)
    _apply_lora_plus(settings_by_name, lr_options, module_lrs.keys())
    if galore is not None:
        galore_settings = {"galore": (galore.rank, galore.update_proj_gap, galore.scale, galore.proj_type)}
        for name in parameter_selection.galore_targets(model, trainable, galore):
            settings_by_name[name] = settings_by_name[name].with_rule(
                "GaLore", extra={**settings_by_name[name].extra, **galore_settings}
            )
    groups: dict[str, ParamGroup] = {}
    for name, group_settings in settings_by_name.items():
        empty_group = {
            **group_settings.extra,
            "name": group_settings.name,
            "params": [],
            "lr": group_settings.lr,
            "weight_decay": group_settings.weight_decay,
        }
        groups.setdefault(repr(group_settings), empty_group)["params"].append(trainable[name])
    return sorted(groups.values(), key=lambda group: group["lr"] != lr)


def has_custom_groups(model: nn.Module, lr_options: LearningRateOptions, galore: GaLoreConfig | None) -> bool:
    """Tells whether an option or the model asks for other groups than the stock Trainer's two."""
    return bool(lr_options.learning_rate_flags() or galore or hasattr(model, "create_optimizer_param_groups"))


def format_groups(groups: Sequence[Mapping[str, Any]]) -> str:
    """Formats the non-empty groups as a table for the log."""
    rows = [("group", "tensors", "parameters", "lr", "weight_decay")]
    for number, group in enumerate(groups, start=1):
        if tensors := group["params"]:
            lr, size = (
                group.get("initial_lr", group.get("lr")),
                sum(full_shape(tensor).numel() for tensor in tensors),
            )
            numbers = f"{len(tensors)}", f"{size:,}", f"{float(lr or 0):g}", f"{group.get('weight_decay', 0):g}"
            rows.append((str(group.get("name", f"group {number}")), *numbers))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  " + "  ".join([name.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]) for name, *rest in rows
    )


def _settings_from_model(
    model: Any, trainable: Mapping[str, nn.Parameter], lr: float, weight_decay: float
) -> dict[str, _GroupSettings]:
    if not hasattr(model, "create_optimizer_param_groups"):
        return {}
    names = {id(parameter): name for name, parameter in trainable.items()}
    settings_by_name: dict[str, _GroupSettings] = {}
    for number, group in enumerate(model.create_optimizer_param_groups(lr, weight_decay), start=1):
        extra = dict(group)
        params = extra.pop("params")
        label = str(extra.pop("name", f"the model's group {number}"))
        group_settings = _GroupSettings((label,), extra.pop("lr", lr), extra.pop("weight_decay", weight_decay), extra)
        for entry in [params] if isinstance(params, nn.Parameter) else params:
            if (name := names.get(id(entry[1] if isinstance(entry, tuple) else entry))) is None:
                continue  # frozen
            if settings_by_name.setdefault(name, group_settings) is not group_settings:
                raise InputError(f"The model's create_optimizer_param_groups puts {name} in two groups.")
    if missing := trainable.keys() - settings_by_name.keys():
        raise InputError(f"The model's create_optimizer_param_groups leaves out {min(missing)}. Add it, or freeze it.")
    return settings_by_name


def module_learning_rates(
    model: nn.Module, names: Collection[str], lr_options: LearningRateOptions
) -> dict[str, tuple[str, float]]:
    """Maps each parameter that a per-module flag matches to its group label and learning rate. The last match wins."""
    lr_flags = {
        "vit_lr": ("vision tower", parameter_selection.vision_tower),
        "mm_projector_lr": ("projector", parameter_selection.projector),
        "learning_rate_new_params": ("new parameters", parameter_selection.new_parameters),
    }
    rules: list[tuple[str, str, float, Iterable[str]]] = [
        (flag, label, lr, find(model, names))
        for flag, (label, find) in lr_flags.items()
        if (lr := getattr(lr_options, flag)) is not None
    ]
    rules += [
        (f"module_lr {pattern}", pattern, lr, parameter_selection.matching(names, [pattern]))
        for pattern, lr in lr_options.module_learning_rates()
    ]
    chosen: dict[str, tuple[str, float]] = {}
    for flag, label, lr, matched in reversed(rules):
        if not (matched := set(matched)):
            raise InputError(
                f"--{flag} matches no trainable parameter. Their names are like {min(names)}, and a tied LM head "
                "has its embedding's name."
            )
        if matched <= chosen.keys():
            raise InputError(f"--{flag} has no effect: a later --module_lr takes all that it matches. Put it last.")
        chosen |= dict.fromkeys(matched - chosen.keys(), (label, lr))
    return chosen


def _apply_lora_plus(
    settings_by_name: dict[str, _GroupSettings], lr_options: LearningRateOptions, has_module_lr: Collection[str]
) -> None:
    ratio, embedding_lr = lr_options.lora_lr_ratio, lr_options.lora_embedding_lr
    embeddings = parameter_selection.matching(settings_by_name, ["lora_embedding_[AB]"])
    # DoRA's magnitudes go with B, as in PEFT's and the authors' optimizers.
    lora_b_names = parameter_selection.matching(settings_by_name, ["lora_B", "lora_magnitude_vector"])
    if ratio is not None and not lora_b_names:
        raise InputError("--lora_lr_ratio has no effect: no LoRA layer trains. Leave it out.")
    if embedding_lr is not None and not embeddings:
        raise InputError("--lora_embedding_lr has no effect: the embedding is not in --lora_target_modules.")
    if embedding_lr is None and ratio not in (None, 1):
        embedding_lr = LORA_PLUS_EMBEDDING_LR
        embeddings = [name for name in embeddings if name not in has_module_lr]
    if ratio is not None:
        settings_by_name |= {
            name: settings_by_name[name].with_rule("LoRA B", lr=settings_by_name[name].lr * ratio)
            for name in lora_b_names
        }
    if embedding_lr is not None:
        settings_by_name |= {
            name: settings_by_name[name].with_rule("LoRA embedding", lr=embedding_lr) for name in embeddings
        }
