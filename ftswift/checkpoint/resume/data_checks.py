"""Checking a resumed run's data against its record. A newer release may label the same files differently."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ftswift.arguments.option import Resume
from ftswift.arguments.train import TrainArguments
from ftswift.checkpoint.resume.flag_checks import WEIGHTS_ONLY_ADVICE, format_value, recorded_value
from ftswift.checkpoint.resume.resume_point import ResumePoint
from ftswift.data.conversation import stored_parts
from ftswift.data.dataset_splits import DatasetSplits
from ftswift.data.images.references import DATA_URL_PREFIX
from ftswift.data.pipeline import PreparedData
from ftswift.data.preprocessor import load_tokenizer
from ftswift.data.readers.sources import LocalFile, find_sources
from ftswift.data.templates.serving_defaults import remove_serving_defaults
from ftswift.models.source import ModelSource
from ftswift.storage.run_record import RunRecord
from ftswift.utils.errors import InputError

logger = logging.getLogger(__name__)


def check_same_data(
    point: ResumePoint, record: RunRecord, args: TrainArguments, data: PreparedData, source: ModelSource
) -> ResumePoint:
    """Refuses other examples than the run's, unless ftswift itself is all that has changed. `point` then says so."""
    rows_differ = data.digest != record.data_digest
    validation_differs = bool(data.validation_digest) and record.validation_digest not in (None, data.validation_digest)
    if not (rows_differ or validation_differs):
        return point
    saved, now = load_tokenizer(source, point.folder), data.preprocessor.tokenizer
    remove_serving_defaults(saved, record.system, record.enable_thinking)  # which a full checkpoint has
    same_template = record.template_type != "auto" or saved.chat_template == now.chat_template
    if not (same_template and saved.get_vocab() == now.get_vocab() and has_same_inputs(record, args, data.rows)):
        raise _other_data_error(record, rows_differ=rows_differ)
    logger.warning(
        "The run's files are unchanged, but this version of ftswift reads or labels their rows differently. The run "
        "goes on with the corrected rows.%s",
        " Its earlier scores cannot be compared, so the next validation sets the best anew." * validation_differs,
    )
    return replace(point, rows_corrected=rows_differ, validation_corrected=validation_differs)


def resumed_total_steps(point: ResumePoint, record: RunRecord, flags: Mapping[str, Any], counted: int) -> int:
    """Returns the run's length. A finished run stays finished, even if its corrected rows would take more steps."""
    if not point.rows_corrected:
        return counted
    state = point.saved.read_state()
    same_length = all(record.flags.get(name) == flags[name] for name in ("num_train_epochs", "max_steps"))
    return state["max_steps"] if same_length and state["global_step"] >= state["max_steps"] else counted


def has_same_inputs(record: RunRecord, args: TrainArguments, rows: DatasetSplits) -> bool:
    """Tells whether the files, and the flags that make examples of them, are the run's own."""
    names = args.flags_with(Resume.SHAPES_DATA) + ([] if record.files_digest else ["dataset", "val_dataset"])
    if any(format_value(recorded_value(record, args, name)) != format_value(getattr(args, name)) for name in names):
        return False
    image_rows = rows.all_rows.where(rows.all_rows.metadata("has_images"))
    parts = (part for row in image_rows for reference in row.all_images for part in stored_parts(reference))
    paths = [Path(part) for part in parts if not part.startswith(DATA_URL_PREFIX)]
    if record.files_digest is None:
        if (files := _local_files(args)) is None:
            return False
        paths += files
    elif record.files_digest != rows.files_digest:
        return False
    began = record.date.timestamp() + 1  # it is stored in whole seconds
    return all(path.stat().st_mtime < began for path in paths)


def _other_data_error(record: RunRecord, *, rows_differ: bool) -> InputError:
    by_time = f" A file that was modified after {record.date} counts as changed." * (record.files_digest is None)
    if rows_differ:
        return InputError(
            "The training rows differ from those of the run to resume. Give the same files, --system, "
            f"--template_type and --max_length, {WEIGHTS_ONLY_ADVICE}.{by_time}"
        )
    return InputError(
        "The validation rows differ from those of the run to resume, so its scores could not be compared. "
        f"Give the same --val_dataset, {WEIGHTS_ONLY_ADVICE}.{by_time}"
    )


def _local_files(args: TrainArguments) -> list[Path] | None:
    """Returns None if any rows come from elsewhere, and so have no modification time."""
    sources = [
        source
        for specs, for_training in ((args.dataset, True), (args.val_dataset, False))
        for spec in specs
        for source in find_sources(spec, for_training=for_training, streaming=args.streaming and for_training)
    ]
    files = [source.path for source in sources if isinstance(source, LocalFile) and source.path.is_file()]
    return files if len(files) == len(sources) else None
