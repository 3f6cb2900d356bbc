"""Checking a resumed run's flags against its record, before the model loads."""

import json
import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ftswift.arguments.model import ModelSourceOptions
from ftswift.arguments.option import Resume, option_names
from ftswift.arguments.task import ClassifierOptions, Task
from ftswift.arguments.train import TrainArguments
from ftswift.arguments.trainer import BatchOptions
from ftswift.storage.model_identity import ModelIdentity
from ftswift.storage.run_record import RunRecord
from ftswift.utils.errors import InputError

WEIGHTED_FLAGS = ("loss_type", "reward_funcs")
"""Their order counts, since their weights go by position."""
WEIGHTS_ONLY_ADVICE = "or keep only its weights with --resume_only_model"


def check_same_recipe(record: RunRecord, recipe: str) -> None:
    """Refuses to continue a run with another training method."""
    if record.recipe != recipe:
        raise InputError(
            f"The run to resume was trained by ftswift {record.recipe}, not {recipe}. Resume it with that command, "
            f"{WEIGHTS_ONLY_ADVICE}."
        )


def changes_method(record: RunRecord, given: TrainArguments) -> bool:
    """Tells whether the command names another `--rlhf_type` than the run, whose loss flags would then not fit."""
    return "rlhf_type" in given.given and record.flags.get("rlhf_type") not in (None, given.rlhf_type)


def check_fixed_flags(record: RunRecord, args: TrainArguments, *, only_model: bool) -> None:
    """Refuses a change to any flag whose option says that a resume must keep it."""
    fixed = [] if only_model else args.flags_with(Resume.FIXED)
    head, by_weights = Task.of(record.flags).head, args.flags_with(Resume.FIXED_BY_WEIGHTS)
    new_head = Task.of(args.to_dict()).head
    if head and (new_head is None or bool(new_head.problem_type) != bool(head.problem_type)):
        kind, command = ("classifier", "sft --task_type seq_cls") if head.problem_type else ("reward model", "rm")
        raise InputError(
            f"The starting checkpoint is a {kind}, which only ftswift {command} continues. Name a language model's."
        )
    if only_model and head is None and args.sft_type == "lora":  # a language model's adapter may get a new head
        by_weights = [name for name in by_weights if name not in option_names(ClassifierOptions)]
    for name in by_weights + fixed:
        values = getattr(args, name), recorded_value(record, args, name)
        now, before = (" ".join(value) if value and name in WEIGHTED_FLAGS else format_value(value) for value in values)
        if before != now:
            advice = "Repeat the run's own flags" + (f", {WEIGHTS_ONLY_ADVICE}" if name in fixed else "")
            raise InputError(f"--{name} is {now}, but the run to resume had it {before}. {advice}.")


def check_same_step_size(record: RunRecord, flags: Mapping[str, Any], devices: int) -> None:
    """Refuses another number of rows in a step. How they are divided over batches and devices may change."""
    rows, rows_before = _rows_in_step(flags, devices), _rows_in_step(record.flags, record.devices)
    if rows != rows_before:
        several = " x devices" * (max(devices, record.devices) > 1)
        advice = "Repeat the run's own flags" if devices == record.devices else f"Choose flags that give {rows_before}"
        raise InputError(
            f"--batch_size x --gradient_accumulation_steps{several} is {rows}, but the run to resume had it "
            f"{rows_before}. {advice}, {WEIGHTS_ONLY_ADVICE}."
        )


def pin_model_revision(record: RunRecord, given: ModelSourceOptions) -> ModelSourceOptions:
    """Makes the run's own model name mean the same hub and revision, even if the branch has moved since."""
    same_name = (given.model, given.model_revision) == (record.flags.get("model"), record.flags.get("model_revision"))
    if same_name and record.base_model.hub is not None:
        pinned = record.base_model.as_options(trust_remote_code=given.trust_remote_code)
        return replace(pinned, rope_scaling=given.rope_scaling, max_model_len=given.max_model_len)
    return given


def check_same_model(record: RunRecord, model: ModelIdentity) -> None:
    """Refuses another base model. A folder that is gone may have moved; the weights are compared once they load."""
    before = record.base_model
    if before != model and (before.hub is not None or Path(before.name).exists()):
        was = " at ".join(filter(None, (before.name, before.revision)))
        raise InputError(f"--model is not the one that the run to resume trained on, {was}. Name that one.")


def recorded_value(record: RunRecord, args: TrainArguments, name: str) -> Any:
    """Returns a flag's value in the record. A merged model's record has no flags, and so has their defaults."""
    return record.flags.get(name, args.find_option(name).default)


def format_value(value: object) -> str:
    """Formats a flag's value for a message, and so that equal values compare equal after a trip through JSON."""
    if value in (None, (), []):
        return "unset"
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, dict):
        return json.dumps(value, sort_keys=True)
    if not isinstance(value, list | tuple):
        return str(value)
    return " ".join(sorted(value) if isinstance(value[0], str) else map(format_value, value))  # numbers have an order


def _rows_in_step(flags: Mapping[str, Any], devices: int) -> int:
    batches = BatchOptions(
        batch_size=flags.get("batch_size"), gradient_accumulation_steps=flags.get("gradient_accumulation_steps")
    )
    return devices * math.prod(batches.per_device(devices))
