"""Resuming a run whose files are the same, but whose rows this release reads or labels otherwise."""

import logging
from dataclasses import replace

from ftswift.arguments.commands import SftArguments
from ftswift.checkpoint.resume.flag_checks import has_same_inputs, refuse_other_data
from ftswift.checkpoint.resume.resume_point import ResumePoint
from ftswift.data.pipeline import PreparedData
from ftswift.data.preprocessor import load_tokenizer
from ftswift.models.source import ModelSource
from ftswift.storage.run_record import RunRecord

logger = logging.getLogger(__name__)


def with_corrections(
    point: ResumePoint, earlier: RunRecord, args: SftArguments, data: PreparedData, source: ModelSource
) -> ResumePoint:
    """Refuses other examples, unless ftswift itself is all that has changed."""
    rows = data.digest != earlier.data_digest
    validation = bool(data.validation_digest) and earlier.validation_digest not in (None, data.validation_digest)
    if not (rows or validation):
        return point
    saved, now = load_tokenizer(source, point.folder), data.preprocessor.tokenizer
    same_template = earlier.template_type != "auto" or saved.chat_template == now.chat_template
    if not (same_template and saved.get_vocab() == now.get_vocab() and has_same_inputs(earlier, args, data.rows)):
        refuse_other_data(earlier, data.digest, data.validation_digest)
    logger.warning(
        "The run's files are unchanged, but this version of ftswift reads or labels their rows differently. The run "
        "goes on with the corrected rows.%s",
        " Its earlier scores cannot be compared, so the next validation sets the best anew." * validation,
    )
    return replace(point, rows_corrected=rows, validation_corrected=validation)


def steps_of_run(point: ResumePoint, earlier: RunRecord, args: SftArguments, counted: int) -> int:
    """A finished run stays finished, even if its corrected rows would take more steps."""
    if not point.rows_corrected:
        return counted
    state = point.saved.read_state()
    same_length = all(earlier.flags.get(name) == getattr(args, name) for name in ("num_train_epochs", "max_steps"))
    return state["max_steps"] if same_length and state["global_step"] >= state["max_steps"] else counted
