"""Filling an export's folder, which appears whole or not at all."""

import logging
from pathlib import Path

from safetensors import SafetensorError

from ftswift.arguments.commands import ExportArguments
from ftswift.arguments.export import MergeOptions
from ftswift.arguments.model import QuantizationOptions
from ftswift.checkpoint.finding import Checkpoint
from ftswift.errors import FtswiftError, one_line
from ftswift.export.folder import drafted
from ftswift.export.merge import Merge
from ftswift.export.ollama import modelfile
from ftswift.export.serving import Serving
from ftswift.models.source import ModelSource

logger = logging.getLogger(__name__)


def export(
    args: ExportArguments,
    checkpoint: Checkpoint,
    source: ModelSource,
    quantization: QuantizationOptions,
    target: Path,
    *,
    is_private: bool,
) -> None:
    serving, kind = Serving.of(checkpoint, source), args.to_gguf or ("f16" if args.to_ollama else None)
    gguf_name = f"model-{kind}.gguf"
    if kind:
        from ftswift.export.gguf_file import GgufConversion

        conversion = GgufConversion(serving, kind)
    recipe = modelfile(serving, gguf_name) if args.to_ollama else None
    merge = Merge(checkpoint, source, args._group(MergeOptions), quantization) if checkpoint.is_adapter else None
    try:
        with drafted(target.resolve(), overwrite=args.overwrite_output_dir, is_private=is_private) as draft:
            if merge:
                merge.write(draft, serving)
            elif checkpoint.record:
                checkpoint.record.write(draft)
            if kind:
                conversion.write(draft if merge else checkpoint.folder, draft / gguf_name, target.resolve().name)
            if recipe:
                (draft / "Modelfile").write_text(recipe, encoding="utf-8", newline="\n")
    except (OSError, SafetensorError) as error:
        raise FtswiftError(f"{target} could not be written: {one_line(error)}. The checkpoint is untouched.") from error
    serving.report_what_callers_must_pass(target)
    if kind:
        logger.info("The GGUF file is %s.", target / gguf_name)
    if recipe:
        logger.info("For Ollama, in that folder: ollama create NAME -f Modelfile")
