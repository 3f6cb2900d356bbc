"""What a resumed `sft` run must keep from the one that it continues. Checked before the model loads."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ftswift.arguments.commands import SftArguments
from ftswift.arguments.model import ModelSourceOptions
from ftswift.arguments.option import Resume
from ftswift.arguments.trainer import BatchOptions
from ftswift.data.dataset_splits import DatasetSplits
from ftswift.data.images.references import DATA_URL_PREFIX
from ftswift.data.readers.sources import LocalFile, find_sources
from ftswift.storage.model_identity import ModelIdentity
from ftswift.storage.run_record import RunRecord
from ftswift.utils.errors import InputError

AFRESH = "or keep only its weights with --resume_only_model"


def refuse_changed_flags(record: RunRecord, args: SftArguments, *, only_model: bool) -> None:
    fixed = [] if only_model else args.flags_with(Resume.FIXED)
    for name in args.flags_with(Resume.FIXED_BY_WEIGHTS) + fixed:
        now = getattr(args, name)
        before = record.flags.get(name, args.find_option(name).default)  # a flag that is newer than the run
        if shown(before) != shown(now):
            advice = "Repeat the run's own flags" + (f", {AFRESH}" if name in fixed else "")
            raise InputError(f"--{name} is {shown(now)}, but the run to resume had it {shown(before)}. {advice}.")


def refuse_another_step_size(record: RunRecord, args: SftArguments, devices: int) -> None:
    rows, rows_before = _rows_in_step(args.to_dict(), devices), _rows_in_step(record.flags, record.devices)
    if rows != rows_before:
        several = " x devices" * (max(devices, record.devices) > 1)
        advice = "Repeat the run's own flags" if devices == record.devices else f"Choose flags that give {rows_before}"
        raise InputError(
            f"--batch_size x --gradient_accumulation_steps{several} is {rows}, but the run to resume had it "
            f"{rows_before}. {advice}, {AFRESH}."
        )


def pinned_source(record: RunRecord, given: ModelSourceOptions) -> ModelSourceOptions:
    """The same name means the same hub and revision, even if the branch has moved since."""
    same_name = (given.model, given.model_revision) == (record.flags.get("model"), record.flags.get("model_revision"))
    if same_name and record.base_model.hub is not None:
        return record.base_model.as_options(trust_remote_code=given.trust_remote_code)
    return given


def refuse_another_model(record: RunRecord, model: ModelIdentity) -> None:
    """A folder that is gone may have moved; the weights themselves are compared once they have loaded."""
    before = record.base_model
    if before != model and (before.hub is not None or Path(before.name).exists()):
        was = " at ".join(filter(None, (before.name, before.revision)))
        raise InputError(f"--model is not the one that the run to resume trained on, {was}. Name that one.")


def has_same_inputs(record: RunRecord, args: SftArguments, rows: DatasetSplits) -> bool:
    """Whether the files, and the flags that make examples of them, are the run's own."""
    names = args.flags_with(Resume.SHAPES_DATA) + ([] if record.files_digest else ["dataset", "val_dataset"])
    if any(
        shown(record.flags.get(name, args.find_option(name).default)) != shown(getattr(args, name)) for name in names
    ):
        return False
    shown_rows = rows.all_rows.where(rows.all_rows.metadata("has_images"))
    paths = [Path(image) for row in shown_rows for image in row.images if not image.startswith(DATA_URL_PREFIX)]
    if record.files_digest is None:
        if (files := _local_files(args)) is None:
            return False
        paths += files
    elif record.files_digest != rows.files_digest:
        return False
    began = record.date.timestamp() + 1  # it is stored in whole seconds
    return all(path.stat().st_mtime < began for path in paths)


def refuse_other_data(record: RunRecord, data_digest: str, validation_digest: str | None) -> None:
    by_time = f" A file that was modified after {record.date} counts as changed." * (record.files_digest is None)
    if record.data_digest != data_digest:
        raise InputError(
            "The training rows differ from those of the run to resume. Give the same files, --system, "
            f"--template_type and --max_length, {AFRESH}.{by_time}"
        )
    if validation_digest and record.validation_digest not in (None, validation_digest):
        raise InputError(
            "The validation rows differ from those of the run to resume, so its scores could not be compared. "
            f"Give the same --val_dataset, {AFRESH}.{by_time}"
        )


def _local_files(args: SftArguments) -> list[Path] | None:
    """None if any rows come from elsewhere, and so have no time of last change."""
    sources = [
        source
        for specs, for_training in ((args.dataset, True), (args.val_dataset, False))
        for spec in specs
        for source in find_sources(spec, for_training=for_training, streaming=args.streaming and for_training)
    ]
    files = [source.path for source in sources if isinstance(source, LocalFile) and source.path.is_file()]
    return files if len(files) == len(sources) else None


def _rows_in_step(flags: Mapping[str, Any], devices: int) -> int:
    rows, accumulation = flags.get("batch_size"), flags.get("gradient_accumulation_steps")
    return devices * math.prod(
        BatchOptions(batch_size=rows, gradient_accumulation_steps=accumulation).per_device(devices)
    )


def shown(value: object) -> str:
    if value in (None, (), []):
        return "unset"
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return " ".join(sorted(value)) if isinstance(value, list | tuple) else str(value)
