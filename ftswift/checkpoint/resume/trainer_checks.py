"""Checking that a Trainer matches the checkpoint that it resumes: its settings, data, optimizer and base model."""

import json
from collections.abc import Mapping, Sequence, Sized
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import nn

from ftswift.models import pissa
from ftswift.utils.errors import InputError
from ftswift_backends.base import Backend, full_shape

SAMPLED_ROWS = 64
SAMPLED_TENSORS, SAMPLED_VALUES = 4, 32
LOSS_SETTINGS = ("label_smoothing_factor", "neftune_noise_alpha")
SETTING_NAMES = {
    "rows_in_step": "the batch size x accumulation",
    "training_rows": "the number of training rows",
    "objective": "the objective",
}
OPTIMIZER_SETTINGS = {
    **{"initial_lr": "learning rate", "weight_decay": "weight decay", "betas": "beta pair", "eps": "epsilon"},
    **{"galore": "rank, gap, scale or side of GaLore"},
}
DEFAULT_OBJECTIVE = "cross-entropy"


def run_settings(args: Any, dataset: Any, objective: object | None) -> dict[str, Any]:
    """Returns what identifies a run, from its `TrainingArguments`, training data and custom objective."""
    return {
        "rows_in_step": args.train_batch_size * args.gradient_accumulation_steps * args.world_size,
        "training_rows": len(dataset) if isinstance(dataset, Sized) else None,
        "training_rows_digest": _digest_rows(dataset),
        "learning_rate": args.learning_rate,
        "seed": args.seed,
        "data_seed": args.data_seed,
        "train_sampling_strategy": args.train_sampling_strategy,
        "dataloader_drop_last": args.dataloader_drop_last,
        "metric_for_best_model": args.metric_for_best_model,
        "greater_is_better": args.greater_is_better,
        **{name: getattr(args, name) for name in LOSS_SETTINGS},
        **({} if objective is None else {"objective": type(objective).__name__}),
    }


def check_same_settings(saved: Mapping[str, Any], now: Mapping[str, Any], folder: Path) -> None:
    """Refuses a setting that differs from the saved one. One that was not saved cannot be compared."""
    if saved:
        saved, now = ({"objective": DEFAULT_OBJECTIVE, **settings} for settings in (saved, now))
    for name, value in now.items():
        if (before := saved.get(name, value)) == value or name in LOSS_SETTINGS:
            continue
        if name != "training_rows_digest":
            raise resume_error(folder, f"{SETTING_NAMES.get(name, name)} is {value}, and was {before}")
        if before and value:
            raise resume_error(folder, "the training rows differ from its own")


def describe_loss_changes(saved: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Describes the changed settings that alter the loss and that a resume allows."""
    changed = [name for name in LOSS_SETTINGS if saved.get(name, now[name]) != now[name]]
    return [f"{name} is {now[name]}, and was {saved[name]}" for name in changed]


def optimizer_settings(optimizer: Any) -> list[dict[str, Any]]:
    """Returns each group's hyperparameters by readable name. Loading a saved state overwrites them in silence."""
    return [
        {name: _to_plain(group[key]) for key, name in OPTIMIZER_SETTINGS.items() if key in group}
        for group in optimizer.param_groups
    ]


def check_same_optimizer(saved: Sequence[Mapping[str, Any]], now: Sequence[Mapping[str, Any]], folder: Path) -> None:
    """Refuses a checkpoint whose `optimizer_settings` differ from this run's."""
    for before, group in zip(saved, now, strict=True):
        if before.keys() != group.keys():
            raise resume_error(folder, "it was saved with another optimizer or schedule")
        for name, value in group.items():
            if before[name] != value:
                raise resume_error(folder, f"the {name} is {value}, and was {before[name]}")


def sample_frozen_weights(model: nn.Module, backend: Backend) -> dict[str, list[float]]:
    """Samples a few of the weights that a checkpoint leaves out. They tell one base model from another."""
    frozen = [(name, weight) for name, weight in model.named_parameters() if _is_frozen_matrix(weight)]
    # Not adapters: an inactive one is frozen too.
    frozen = [(name, w) for name, w in frozen if not any(f".{a}." in name for a in getattr(model, "peft_config", ()))]
    if pissa.has_initial_weights(model):  # what is left of an adapted weight depends on the SVD
        frozen = [(name, weight) for name, weight in frozen if ".base_layer." not in name]
    chosen = frozen[:: max(len(frozen) // SAMPLED_TENSORS, 1)]
    return {name: _first_values(weight, backend).tolist() for name, weight in chosen}


def check_same_base(saved: Mapping[str, list[float]], model: nn.Module, backend: Backend, folder: Path) -> None:
    """Refuses a model whose frozen weights differ from the checkpoint's sample of them."""
    weights = dict(model.named_parameters())
    for name, values in saved.items():
        weight = weights.get(name)
        if weight is None or not _is_frozen_matrix(weight):
            continue
        now, before = _first_values(weight, backend), torch.tensor(values)
        # The tolerance lets a base be held in another precision.
        if now.shape != before.shape or not torch.allclose(now, before, rtol=1e-2, atol=1e-6):
            raise InputError(f"{folder} was trained on another base model: {name} differs. Load that one.")


def resume_error(folder: Path, reason: str) -> InputError:
    """Returns the error for a checkpoint that this run cannot continue."""
    return InputError(
        f"{folder} cannot be continued: {reason}. Repeat the run's own settings, or keep only its weights "
        "with --resume_only_model."
    )


def _is_frozen_matrix(weight: torch.Tensor) -> bool:
    has_values = weight.is_floating_point() and not weight.is_meta
    shape = full_shape(weight)  # 4-bit weights may be packed in one column of floats
    return has_values and not weight.requires_grad and len(shape) == 2 and shape[1] > 1


def _first_values(weight: torch.Tensor, backend: Backend) -> torch.Tensor:
    return backend.full_tensor(weight)[0, :SAMPLED_VALUES].cpu().float()


def _digest_rows(dataset: Any) -> str | None:
    """Hashes evenly spaced rows, but only where reading one can neither cost much nor draw random numbers."""
    is_table = type(dataset).__module__.startswith("datasets.") and isinstance(dataset, Sized)
    if not (isinstance(dataset, list | tuple) or (is_table and dataset.format["type"] != "custom")):
        return None
    rows = [dataset[index] for index in range(0, len(dataset), max(len(dataset) // SAMPLED_ROWS, 1))]
    return xxhash.xxh3_128_hexdigest(json.dumps(rows, default=_to_json_or_type_name, skipkeys=True).encode())


def _to_json_or_type_name(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    return value.tolist() if hasattr(value, "tolist") else type(value).__name__


def _to_plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_to_plain(item) for item in value]
    return value.item() if isinstance(value, torch.Tensor) else value
