"""Writing an export's files: the merged model, its GGUF file and Ollama's Modelfile."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from safetensors import SafetensorError

from ftswift.arguments.export import QUANTIZER_TYPES, ExportOutputOptions, MergeOptions
from ftswift.arguments.model import QuantizationOptions
from ftswift.export.gguf_tools import LlamaCppConversion, quantize
from ftswift.export.merge import Merge
from ftswift.export.merge_math import MAX_ROUNDING_ERROR, RoundingStats
from ftswift.export.ollama import render_modelfile
from ftswift.export.output_folder import atomic_output_folder
from ftswift.export.quantized_model import write_quantized
from ftswift.export.serving_settings import ServingSettings
from ftswift.models.consolidation import consolidate, plain_model
from ftswift.models.source import ModelSource
from ftswift.models.weight_files import StoredWeights
from ftswift.storage.lookup import Checkpoint
from ftswift.utils.errors import FtswiftError, one_line

if TYPE_CHECKING:
    from ftswift.export.gguf_file import GgufConversion

logger = logging.getLogger(__name__)


def write_export(
    checkpoint: Checkpoint,
    source: ModelSource,
    target: Path,
    output: ExportOutputOptions,
    merging: MergeOptions,
    quantization: QuantizationOptions,
    *,
    stored_as: QuantizationOptions | None,
    is_private: bool,
) -> None:
    """Writes the export into `target`, which appears complete or not at all.

    `quantization` is the base's in training, and `stored_as` the result's.
    """
    serving, writes_gguf, rounding = (
        ServingSettings.from_checkpoint(checkpoint, source),
        output.to_gguf or output.to_ollama,
        RoundingStats(),
    )
    conversion = _choose_conversion(serving, output.gguf_converter) if writes_gguf else None
    modelfile_body = render_modelfile(serving) if output.to_ollama else None
    merge = Merge(checkpoint, source, merging, quantization) if checkpoint.is_adapter else None
    try:
        with atomic_output_folder(
            target.resolve(), overwrite=output.overwrite_output_dir, is_private=is_private
        ) as draft:
            if merge:
                rounding = merge.write(draft, serving)
            elif output.to_hf:
                consolidate(checkpoint.folder, draft)
            elif checkpoint.record:
                checkpoint.record.write(draft)
            if stored_as:
                merged = ModelSource(source.identity, draft, source.trust_remote_code)
                write_quantized(merged if merge else source, draft, stored_as, merging)
            if conversion:
                gguf_name = f"model-{(kind := _gguf_type(output.to_gguf, rounding))}.gguf"
                model = draft if merge or output.to_hf else checkpoint.folder
                with plain_model(model, draft.with_name("consolidated")) as folder:
                    _write_gguf(conversion, folder, draft / gguf_name, target.resolve().name, kind)
            if modelfile_body:
                (draft / "Modelfile").write_text(
                    f"FROM ./{gguf_name}\n{modelfile_body}", encoding="utf-8", newline="\n"
                )
    except (OSError, SafetensorError) as error:
        raise FtswiftError(f"{target} could not be written: {one_line(error)}. The checkpoint is untouched.") from error
    if merge and merging.dtype == "auto" and not stored_as:
        _report_doubled_size(source.folder, target)
    serving.report_what_callers_must_pass(target)
    if writes_gguf:
        logger.info("The GGUF file is %s.", target / gguf_name)
    if modelfile_body:
        logger.info("For Ollama, in that folder: ollama create NAME -f Modelfile")


def _choose_conversion(serving: ServingSettings, converter: str | None) -> "GgufConversion | LlamaCppConversion":
    if converter:
        return LlamaCppConversion(Path(converter), serving.gguf_template)
    from ftswift.export.gguf_file import GgufConversion  # gguf is an extra

    return GgufConversion(serving)


def _write_gguf(
    conversion: "GgufConversion | LlamaCppConversion", model: Path, path: Path, title: str, kind: str
) -> None:
    if kind not in QUANTIZER_TYPES:
        conversion.write(model, path, title, kind)
        return
    unquantized = path.with_name("unquantized.gguf")
    conversion.write(model, unquantized, title, "bf16")  # which cannot overflow, and is far finer than the result
    quantize(unquantized, path, kind)
    unquantized.unlink()


def _report_doubled_size(base: Path, merged: Path) -> None:
    """Says so if a base in half precision gave weights in fp32."""
    before, after = (StoredWeights.from_model_folder(folder).dominant_dtype() for folder in (base, merged))
    half = {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(before)
    if half and after == torch.float32:
        logger.warning(
            "The merged weights are fp32, twice the size of the base's %s. --dtype %s keeps the base's size, and "
            "rounds the adapter's update.",
            *(half, half),
        )


def _gguf_type(requested: str | None, rounding: RoundingStats) -> str:
    """Returns the type that was asked for; else f16, or f32 if f16 loses too much of a merged adapter's update."""
    kind = requested or "f16"
    # A quantized type is coarser than bf16, so that gives its least error.
    lost = rounding.relative_error({"f32": torch.float32, "f16": torch.float16}.get(kind, torch.bfloat16))
    if lost <= MAX_ROUNDING_ERROR:
        return kind
    message = (
        f"Rounding to {kind} makes an error of {lost:.0%}{' or more' * kind.startswith('q')} of the adapter's update"
    )
    if requested:
        logger.warning("%s in the GGUF file. Use --to_gguf f32 to keep it.", message)
        return kind
    logger.info("%s, so the GGUF file is f32.", message)
    return "f32"
