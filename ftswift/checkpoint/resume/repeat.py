"""Repeating a run from its record (`--repeat_run`), and saying what differs from the original."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ftswift.arguments.hub import PushOptions, PushStrategyOptions, RepoOptions
from ftswift.arguments.option import Resume, option_names
from ftswift.arguments.train import TrainArguments
from ftswift.checkpoint.resume import recorded_flags
from ftswift.checkpoint.resume.flag_checks import changes_method, format_value
from ftswift.checkpoint.resume.resume_point import AUTO
from ftswift.data.readers.sources import find_sources
from ftswift.storage.file_names import RECORD_FILE
from ftswift.storage.lineage import DataFile
from ftswift.storage.lookup import try_read_record
from ftswift.storage.migrations import ADDED_FLAGS
from ftswift.storage.run_record import RunRecord
from ftswift.utils.errors import InputError
from ftswift.utils.hubs import is_repo_reference

PUSH_FLAGS = option_names(PushOptions, RepoOptions, PushStrategyOptions)
"""Never taken from the record: a repeat would replace the model that it is meant to check."""
COMPARED_BY_CONTENT = ("model", "model_revision", "use_hf", "check_model", "token_budget")
DATA_FLAGS = ("dataset", "val_dataset")


def read_original(args: TrainArguments) -> RunRecord | None:
    """Returns the record that `--repeat_run` names, if any. One from a hub chooses nothing that is sent or imported."""
    if args.repeat_run is None:
        return None
    path = Path(args.repeat_run).expanduser()
    path = path / RECORD_FILE if path.is_dir() else path
    if not path.is_file():
        raise InputError(f"{path}: no such file. Name a run's {RECORD_FILE}; ftswift hub pull gets it from a repo.")
    if (record := RunRecord.read_file(path)) is None or not record.flags:
        raise InputError(f"{path} has no flags of an ftswift run. Name the {RECORD_FILE} of the run or a checkpoint.")
    return recorded_flags.without_untrusted_flags(record) if recorded_flags.came_from_a_hub(path.parent) else record


def with_original_flags(given: TrainArguments, recipe: str, *, takes_engine: bool) -> TrainArguments:
    """Returns the flags with the original's in place of the defaults, and with its base's commit, parent and budget."""
    if (record := read_original(given)) is None:
        return given
    if record.recipe != recipe:
        raise InputError(f"{given.repeat_run} is the record of ftswift {record.recipe}; repeat it with that command.")
    if changes_method(record, given):
        raise InputError(
            f"{given.repeat_run} is the record of --rlhf_type {record.flags['rlhf_type']}, whose settings do not carry "
            f"over. Repeat it with that, or give {given.rlhf_type} its own flags."
        )
    flags = recorded_flags.flags_not_given(given, record, given.to_dict().keys() - PUSH_FLAGS)
    if "model" in flags and record.base_model.hub and "model_revision" not in given.given:
        pinned = record.base_model.as_options(trust_remote_code=False)
        flags |= {"model": pinned.model, "model_revision": pinned.model_revision}
    if "token_budget" in flags and flags.get("fast_path", given.fast_path):
        flags["token_budget"] = record.token_budget  # it decides the order of sums, and of dropout's draws
    for name in DATA_FLAGS:
        _require_files(name, flags.get(name) or ())
    args = given.with_defaults(flags)
    if takes_engine and not given.given & set(recorded_flags.ENGINE_FLAGS):
        args = recorded_flags.with_engine_of(args, record)
    return _with_parent(args, record.parent) if record.parent else args


def describe_differences(original: RunRecord, repeat: RunRecord, args: TrainArguments) -> list[str]:
    """Returns a phrase for each thing that may give the repeat other weights than the original."""
    before, now = _conditions(original), _conditions(repeat)
    differences = [
        f"{name} is {format_value(now.get(name))}, and was {format_value(value)}"
        for name, value in before.items()
        if format_value(value) != format_value(now.get(name))
    ]
    if not original.lineage.versions:
        differences.append("perhaps the software, hardware or parent, which so old a record does not name")
    for data in ("train_data", "validation_data"):
        differences += _changed_files(getattr(original.lineage, data), getattr(repeat.lineage, data))
    if original.data_digest != repeat.data_digest:
        differences.append("the training rows give other tokens or labels")
    if original.base_sample and repeat.base_sample and original.base_sample != repeat.base_sample:
        differences.append("the base model has other weights")
    for role, hashes in original.lineage.frozen_models.items():
        if repeat.lineage.frozen_models.get(role) != hashes:
            differences.append(f"the weights of the {role.replace('_', ' ')} differ")
    ignored = {*args.flags_with(Resume.PER_COMMAND), *PUSH_FLAGS, *COMPARED_BY_CONTENT, *DATA_FLAGS}
    for name, value in original.flags.items():
        if name not in repeat.flags and name not in ADDED_FLAGS:  # reading adds those, also another command's
            differences.append(f"--{name} is unknown to this release")
        elif name not in ignored and format_value(value) != format_value(repeat.flags.get(name, value)):
            differences.append(f"--{name} is {format_value(repeat.flags[name])}, and was {format_value(value)}")
    return differences


def _conditions(record: RunRecord) -> dict[str, Any]:
    """A local base goes by its folder's name, which is all that a pushed record has."""
    base, lineage = record.base_model, record.lineage
    conditions: dict[str, Any] = {
        "the base model": f"{base.hub}:{base.name}@{base.revision}" if base.hub else Path(base.name).name,
        "the precision": record.dtype,
        "the number of devices": record.devices,
        "the token budget": record.token_budget,
    }
    if lineage.versions:
        parent = lineage.ancestors[0].weights if lineage.ancestors else None
        conditions |= {"the hash of the parent's weights": parent, "the device": lineage.hardware, **lineage.versions}
    return conditions


def _changed_files(before: Sequence[DataFile], now: Sequence[DataFile]) -> Iterator[str]:
    if before and len(before) != len(now):
        yield f"there are {len(now)} data sets in place of {', '.join(each.dataset for each in before)}"
        return
    for old, new in zip(before, now, strict=False):
        if old.xxh3_128 and new.xxh3_128 and old.xxh3_128 != new.xxh3_128:
            yield f"the hash of {new.dataset} is {new.xxh3_128}, and was {old.xxh3_128}"


def _with_parent(args: TrainArguments, parent: str) -> TrainArguments:
    """A warm start is repeated from the same checkpoint. Under `auto`, that holds until the repeat has begun."""
    has_begun = args.output_dir and try_read_record(Path(args.output_dir).expanduser())
    if args.resume_from_checkpoint and (args.resume_from_checkpoint != AUTO or has_begun):
        return args
    if not (is_repo_reference(parent) or Path(parent).is_dir()):
        raise InputError(
            f"The run began from the checkpoint {parent}, which is not here. Name its place with "
            "--resume_from_checkpoint and --resume_only_model."
        )
    return args.replace(resume_from_checkpoint=parent, resume_only_model=True)


def _require_files(flag: str, specs: Sequence[str]) -> None:
    for spec in specs:
        try:
            if not is_repo_reference(spec):
                find_sources(spec, for_training=flag == "dataset")
        except InputError as error:
            raise InputError(f"{error} The run's record names it; give --{flag} if it lies elsewhere.") from error
