"""What a resumed run must keep from the one that it continues."""

import hashlib
import json
from collections.abc import Iterable

from ftswift.arguments.commands import SftArguments
from ftswift.arguments.model import SourceOptions, TunerOptions
from ftswift.arguments.option import options_of
from ftswift.checkpoint.finding import STATE_FILE, Checkpoint
from ftswift.checkpoint.record import RunRecord, read_json
from ftswift.data.encoding import Example
from ftswift.errors import InputError
from ftswift.models.source import ModelIdentity

# The saved weights, optimizer state and place in the data would override these, or be wrong for them.
FIXED_FLAGS = (
    *(option.name for option in options_of(TunerOptions)),
    *("learning_rate", "optim", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon"),
    *("batch_size", "gradient_accumulation_steps", "dataloader_drop_last", "seed", "data_seed"),
    *("train_sampler_random", "group_by_length", "train_sampling_strategy"),
    *("dataset_test_ratio", "metric_for_best_model", "greater_is_better"),
)


def refuse_changed_flags(record: RunRecord, args: SftArguments) -> None:
    for name in FIXED_FLAGS:
        now = getattr(args, name)
        before = record.flags.get(name, now)
        if _shown(before) != _shown(now):
            raise InputError(
                f"--{name} is {_shown(now)}, but the run to resume had it {_shown(before)}. Repeat the run's own flags."
            )


def pinned_source(record: RunRecord, given: SourceOptions) -> SourceOptions:
    """The same name means the same hub and revision, even if the branch has moved since."""
    same_name = (given.model, given.model_revision) == (record.flags.get("model"), record.flags.get("model_revision"))
    if same_name and record.base_model.hub is not None:
        return record.base_model.as_options(trust_remote_code=given.trust_remote_code)
    return given


def digest(examples: Iterable[Example]) -> str:
    """Of tokens and labels, so that it covers the files, the sample, the template and the length limit."""
    hashed = hashlib.sha256()
    for example in examples:
        hashed.update(json.dumps([example["input_ids"], example["labels"]]).encode())
    return hashed.hexdigest()


def refuse_another_run(checkpoint: Checkpoint, model: ModelIdentity, data_digest: str, total_steps: int) -> None:
    if (record := checkpoint.record) is not None:
        if record.base_model != model:
            was = " at ".join(filter(None, (record.base_model.name, record.base_model.revision)))
            raise InputError(f"--model is not the one that the run to resume trained on, {was}. Name that one.")
        if record.data_digest != data_digest:
            raise InputError(
                "The training rows differ from those of the run to resume. Give the same files, --system, "
                "--template_type and --max_length, or start a new run."
            )
    if (done := read_json(checkpoint.folder / STATE_FILE).get("global_step", 0)) >= total_steps:
        raise InputError(
            f"{checkpoint.folder} has done {done} of {total_steps} steps, so nothing is left to resume. "
            "To train on, raise --num_train_epochs or --max_steps."
        )


def _shown(value: object) -> str:
    return "unset" if value is None else " ".join(value) if isinstance(value, list | tuple) else str(value)
