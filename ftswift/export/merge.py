"""Merging a LoRA adapter into its base model, through PEFT."""

import logging
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from safetensors import SafetensorError

from ftswift import compat
from ftswift.arguments.model import LoadOptions
from ftswift.checkpoint.finding import Checkpoint
from ftswift.checkpoint.record import RunRecord
from ftswift.errors import FtswiftError, one_line
from ftswift.models.loading import DTYPES, load_adapter, load_model
from ftswift.models.source import ModelSource
from ftswift.models.stopping import drop_unused_sampling_settings, stop_at_end_of_turn
from ftswift.models.text import load_text, load_tokenizer

logger = logging.getLogger(__name__)


def merge_adapter(checkpoint: Checkpoint, source: ModelSource, target: Path, dtype: str) -> None:
    record = checkpoint.record
    if dtype == "auto":
        dtype = record.dtype if record else "fp32"
    logger.info("Merging %s into %s, as %s.", checkpoint.folder, source.identity.name, dtype)
    # In fp32 whatever is written, so that the sum is rounded once.
    base = load_model(source, LoadOptions(dtype="fp32"), torch.device("cpu"))
    adapted = load_adapter(base, checkpoint.folder)
    _untie_if_adapted(base)
    model = adapted.merge_and_unload(safe_merge=True).to(DTYPES[dtype])
    drop_unused_sampling_settings(model.generation_config)
    stop_string = None
    if record is None:
        tokenizer = load_tokenizer(source, checkpoint.folder)
    else:
        text = load_text(source, "auto", date=record.date, tokenizer_folder=checkpoint.folder)
        tokenizer, stop_string = text.tokenizer, stop_at_end_of_turn(model, text.encoder)
    _write_whole(target, model, tokenizer, replace(record, dtype=dtype, flags={}) if record else None)
    if record is not None:
        _report_what_callers_must_pass(record, stop_string, target)


def _untie_if_adapted(model: Any) -> None:
    """An update to one of a tied embedding and head would be merged into both."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if head is None or not any(isinstance(layer, BaseTunerLayer) for layer in (embedding, head)):
        return
    head = head.get_base_layer() if isinstance(head, BaseTunerLayer) else head
    if head.weight is embedding.weight:
        head.weight = torch.nn.Parameter(head.weight.detach().clone(), requires_grad=False)
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False


def _write_whole(target: Path, model: Any, tokenizer: Any, record: RunRecord | None) -> None:
    """Written aside and renamed, so that the folder is whole or absent."""
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as scratch:
            draft = Path(scratch) / target.name
            with compat.without_progress_bars():
                model.save_pretrained(draft)
            tokenizer.save_pretrained(draft)
            if record is not None:
                record.write(draft)
            draft.replace(target)
    except (OSError, SafetensorError) as error:
        raise FtswiftError(f"{target} could not be written: {one_line(error)}. The checkpoint is untouched.") from error


def _report_what_callers_must_pass(record: RunRecord, stop_string: str | None, target: Path) -> None:
    needs = []
    if record.system:
        needs.append(f'the system prompt it was trained with ("system" under "ftswift" in {target / "sft_args.json"})')
    if record.enable_thinking is not None:
        needs.append(f"enable_thinking={record.enable_thinking}")
    if stop_string:
        needs.append(f"the stop string {stop_string!r}")
    if needs:
        logger.warning("Outside ftswift, give this model %s.", " and ".join(needs))
