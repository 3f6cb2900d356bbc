"""Filling an export's folder, which appears whole or not at all."""

import logging
from pathlib import Path

import torch
from safetensors import SafetensorError

from ftswift.arguments.export import ExportOutputOptions, MergeOptions
from ftswift.arguments.model import QuantizationOptions
from ftswift.export.merge import Merge
from ftswift.export.merge_math import MOST_ROUNDING, Rounding
from ftswift.export.ollama import modelfile
from ftswift.export.output_folder import drafted
from ftswift.export.serving_settings import Serving
from ftswift.models.source import ModelSource
from ftswift.storage.lookup import Checkpoint
from ftswift.utils.errors import FtswiftError, one_line

logger = logging.getLogger(__name__)


def write_export(
    checkpoint: Checkpoint,
    source: ModelSource,
    target: Path,
    output: ExportOutputOptions,
    merging: MergeOptions,
    quantization: QuantizationOptions,
    *,
    is_private: bool,
) -> None:
    serving, converts, rounding = Serving.of(checkpoint, source), output.to_gguf or output.to_ollama, Rounding()
    if converts:
        from ftswift.export.gguf_file import GgufConversion

        conversion = GgufConversion(serving)
    recipe = modelfile(serving) if output.to_ollama else None
    merge = Merge(checkpoint, source, merging, quantization) if checkpoint.is_adapter else None
    try:
        with drafted(target.resolve(), overwrite=output.overwrite_output_dir, is_private=is_private) as draft:
            if merge:
                rounding = merge.write(draft, serving)
            elif checkpoint.record:
                checkpoint.record.write(draft)
            if converts:
                gguf_name = f"model-{(kind := _gguf_type(output.to_gguf, rounding))}.gguf"
                conversion.write(draft if merge else checkpoint.folder, draft / gguf_name, target.resolve().name, kind)
            if recipe:
                (draft / "Modelfile").write_text(f"FROM ./{gguf_name}\n{recipe}", encoding="utf-8", newline="\n")
    except (OSError, SafetensorError) as error:
        raise FtswiftError(f"{target} could not be written: {one_line(error)}. The checkpoint is untouched.") from error
    serving.report_what_callers_must_pass(target)
    if converts:
        logger.info("The GGUF file is %s.", target / gguf_name)
    if recipe:
        logger.info("For Ollama, in that folder: ollama create NAME -f Modelfile")


def _gguf_type(asked: str | None, rounding: Rounding) -> str:
    """The type that was asked for; else f16, unless that loses too much of a merged adapter's update."""
    kind = asked or "f16"
    # q8_0 is coarser than bf16, so that gives its least error.
    lost = rounding.share({"f32": torch.float32, "f16": torch.float16, "q8_0": torch.bfloat16}[kind])
    if lost <= MOST_ROUNDING:
        return kind
    news = f"Rounding to {kind} makes an error of {lost:.0%}{' or more' * (kind == 'q8_0')} of the adapter's update"
    if asked:
        logger.warning("%s in the GGUF file. Use --to_gguf f32 to keep it.", news)
        return kind
    logger.info("%s, so the GGUF file is f32.", news)
    return "f32"
