"""Filling an export's folder, which appears whole or not at all."""

import json
import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from ftswift.arguments.commands import ExportArguments
from ftswift.arguments.export import MergeOptions
from ftswift.arguments.model import QuantizationOptions
from ftswift.checkpoint.durable import flush_file, flush_folder
from ftswift.checkpoint.finding import Checkpoint
from ftswift.checkpoint.lock import locked
from ftswift.checkpoint.names import EXPORT_LIST
from ftswift.errors import FtswiftError, one_line
from ftswift.export.merge import Merge
from ftswift.export.ollama import modelfile
from ftswift.export.serving import Serving
from ftswift.models.source import ModelSource
from ftswift_hub.base import files_under

logger = logging.getLogger(__name__)


def export(
    args: ExportArguments, checkpoint: Checkpoint, source: ModelSource, quantization: QuantizationOptions, target: Path
) -> None:
    serving, kind = Serving.of(checkpoint, source), args.to_gguf or ("f16" if args.to_ollama else None)
    gguf_name = f"model-{kind}.gguf"
    if kind:
        from ftswift.export.gguf_file import GgufConversion

        conversion = GgufConversion(serving, kind)
    recipe = modelfile(serving, gguf_name) if args.to_ollama else None
    merge = Merge(checkpoint, source, args._group(MergeOptions), quantization) if checkpoint.is_adapter else None
    try:
        with _drafted(target.resolve()) as draft:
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


@contextmanager
def _drafted(target: Path) -> Iterator[Path]:
    """The scratch folder has a fixed name, so that the next export clears what a killed one left."""
    scratch = target.with_name(f".{target.name}.ftswift")
    draft, displaced = scratch / "draft", scratch / "displaced"
    scratch.mkdir(parents=True, exist_ok=True)
    with locked(scratch):
        try:
            for leftover in (draft, displaced):
                shutil.rmtree(leftover, ignore_errors=True)
            draft.mkdir()
            yield draft
            (draft / EXPORT_LIST).write_text(json.dumps({"files": files_under(draft)}) + "\n", encoding="utf-8")
            for path in draft.rglob("*"):
                (flush_file if path.is_file() else flush_folder)(path)
            flush_folder(draft)
            if target.exists():
                target.rename(displaced)
            draft.rename(target)
            flush_folder(target.parent)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
