"""From a model or a checkpoint to something that answers."""

import logging
from dataclasses import replace
from datetime import datetime

from ftswift.arguments.data import PromptOptions
from ftswift.arguments.inference import SamplingOptions
from ftswift.arguments.model import LoadOptions
from ftswift.checkpoint.finding import Checkpoint
from ftswift.checkpoint.record import RunRecord
from ftswift.evaluation.generation import Responder
from ftswift.models.loading import choose_dtype, load_adapter, load_model
from ftswift.models.source import ModelSource
from ftswift.models.text import load_text
from ftswift_backends import NativeBackend, default_device

logger = logging.getLogger(__name__)


def open_responder(
    source: ModelSource,
    checkpoint: Checkpoint | None,
    load: LoadOptions,
    prompt: PromptOptions,
    sampling: SamplingOptions,
) -> Responder:
    """The prompt is built as in training, unless `prompt` says otherwise."""
    record = checkpoint.record if checkpoint else RunRecord.read(source.folder)
    text = load_text(
        source,
        prompt.template_type,
        date=record.date if record else datetime.now(),
        enable_thinking=record.enable_thinking if record else None,
        tokenizer_folder=checkpoint.folder if checkpoint else None,
    )
    backend = NativeBackend(default_device())
    model = load_model(source, replace(load, dtype=choose_dtype(load.dtype, backend)), backend.device)
    if checkpoint is not None and checkpoint.is_adapter:
        model = load_adapter(model, checkpoint.folder)
    system = prompt.system if prompt.system is not None or record is None else record.system
    remembered = ", with the run's system prompt" if system and prompt.system is None else ""
    logger.info("Answering from %s%s.", checkpoint.folder if checkpoint else source.identity.name, remembered)
    return Responder(model, text, sampling, system)
