"""The one function that sorts trainable parameters into an optimizer's groups."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from ftswift.arguments.optimizer import GaLoreConfig, LearningRateOptions
from ftswift.optim import parameter_selection
from ftswift.utils.errors import InputError
from ftswift_backends.base import full_shape

LORA_PLUS_EMBEDDING_RATE = 1e-6

Group = dict[str, Any]


@dataclass(frozen=True)
class _Treatment:
    labels: tuple[str, ...]
    lr: float
    weight_decay: float
    extra: Mapping[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return ", ".join(self.labels + ("no decay",) * (not self.weight_decay)) or "default"

    def but(self, label: str, **changes: Any) -> "_Treatment":
        return replace(self, labels=(*self.labels, label), **changes)


def parameter_groups(
    model: nn.Module,
    *,
    lr: float,
    weight_decay: float,
    decay_names: Collection[str],
    lr_options: LearningRateOptions,
    galore: GaLoreConfig | None,
) -> list[Group]:
    """Each trainable parameter is in exactly one. The first has the plain rate, if any does, since that is logged."""
    trainable = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    if not has_custom_groups(model, lr_options, galore):
        # The stock Trainer's two, even if one is empty, so that each can resume the other's checkpoints.
        return [
            {"name": name, "params": [p for n, p in trainable.items() if (n in decay_names) == decays], "lr": lr}
            | {"weight_decay": weight_decay * decays}
            for name, decays in (("default", True), ("no decay", False))
        ]
    treatments = _models_own(model, trainable, lr, weight_decay) or {
        name: _Treatment((), lr, weight_decay * (name in decay_names)) for name in trainable
    }
    module_rates = module_learning_rates(model, trainable, lr_options)
    for name, (label, own_rate) in module_rates.items():
        treatments[name] = treatments[name].but(label, lr=own_rate)
    _apply_lora_plus(treatments, lr_options, module_rates.keys())
    if galore is not None:
        settings = {"galore": (galore.rank, galore.update_proj_gap, galore.scale, galore.proj_type)}
        for name in parameter_selection.galore_targets(model, trainable, galore):
            treatments[name] = treatments[name].but("GaLore", extra={**treatments[name].extra, **settings})
    groups: dict[str, Group] = {}
    for name, each in treatments.items():
        blank = {**each.extra, "name": each.name, "params": [], "lr": each.lr, "weight_decay": each.weight_decay}
        groups.setdefault(repr(each), blank)["params"].append(trainable[name])
    return sorted(groups.values(), key=lambda group: group["lr"] != lr)


def has_custom_groups(model: nn.Module, lr_options: LearningRateOptions, galore: GaLoreConfig | None) -> bool:
    return bool(lr_options.learning_rate_flags() or galore or hasattr(model, "create_optimizer_param_groups"))


def format_groups(groups: Sequence[Mapping[str, Any]]) -> str:
    rows = [("group", "tensors", "parameters", "rate", "decay")]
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


def _models_own(
    model: Any, trainable: Mapping[str, nn.Parameter], lr: float, weight_decay: float
) -> dict[str, _Treatment]:
    if not hasattr(model, "create_optimizer_param_groups"):
        return {}
    names = {id(parameter): name for name, parameter in trainable.items()}
    treatments: dict[str, _Treatment] = {}
    for number, group in enumerate(model.create_optimizer_param_groups(lr, weight_decay), start=1):
        extra = dict(group)
        given = extra.pop("params")
        label = str(extra.pop("name", f"the model's group {number}"))
        treatment = _Treatment((label,), extra.pop("lr", lr), extra.pop("weight_decay", weight_decay), extra)
        for entry in [given] if isinstance(given, nn.Parameter) else given:
            if (name := names.get(id(entry[1] if isinstance(entry, tuple) else entry))) is None:
                continue  # frozen
            if treatments.setdefault(name, treatment) is not treatment:
                raise InputError(f"The model's create_optimizer_param_groups puts {name} in two groups.")
    if missing := trainable.keys() - treatments.keys():
        raise InputError(f"The model's create_optimizer_param_groups leaves out {min(missing)}. Add it, or freeze it.")
    return treatments


def module_learning_rates(
    model: nn.Module, names: Collection[str], lr_options: LearningRateOptions
) -> dict[str, tuple[str, float]]:
    named_cases = {
        "vit_lr": ("vision tower", parameter_selection.vision_tower),
        "mm_projector_lr": ("projector", parameter_selection.projector),
        "learning_rate_new_params": ("new parameters", parameter_selection.new_parameters),
    }
    rules: list[tuple[str, str, float, Iterable[str]]] = [
        (flag, label, lr, find(model, names))
        for flag, (label, find) in named_cases.items()
        if (lr := getattr(lr_options, flag)) is not None
    ]
    rules += [
        (f"module_lr {it}", it, lr, parameter_selection.matching(names, [it]))
        for it, lr in lr_options.module_learning_rates()
    ]
    chosen: dict[str, tuple[str, float]] = {}
    for flag, label, lr, matched in reversed(rules):
        if not (matched := set(matched)):
            raise InputError(
                f"--{flag} matches no trainable parameter. Their names are like {min(names)}, and a tied head has "
                "its embedding's."
            )
        if matched <= chosen.keys():
            raise InputError(f"--{flag} has no effect: a later --module_lr takes all that it matches. Put it last.")
        chosen |= dict.fromkeys(matched - chosen.keys(), (label, lr))
    return chosen


def _apply_lora_plus(
    treatments: dict[str, _Treatment], lr_options: LearningRateOptions, have_own_rate: Collection[str]
) -> None:
    ratio, embedding_rate = lr_options.lora_lr_ratio, lr_options.lora_embedding_lr
    embeddings = parameter_selection.matching(treatments, ["lora_embedding_[AB]"])
    # DoRA's magnitudes go with B, as in PEFT's and the authors' optimizers.
    faster = parameter_selection.matching(treatments, ["lora_B", "lora_magnitude_vector"])
    if ratio is not None and not faster:
        raise InputError("--lora_lr_ratio has no effect: no LoRA layer trains. Leave it out.")
    if embedding_rate is not None and not embeddings:
        raise InputError("--lora_embedding_lr has no effect: the embedding is not in --lora_target_modules.")
    if embedding_rate is None and ratio not in (None, 1):
        embedding_rate = LORA_PLUS_EMBEDDING_RATE
        embeddings = [name for name in embeddings if name not in have_own_rate]
    if ratio is not None:
        treatments |= {name: treatments[name].but("LoRA B", lr=treatments[name].lr * ratio) for name in faster}
    if embedding_rate is not None:
        treatments |= {name: treatments[name].but("LoRA embedding", lr=embedding_rate) for name in embeddings}
