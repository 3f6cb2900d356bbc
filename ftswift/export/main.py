"""`export_main`. torch is imported only once the input has proved good."""

from collections.abc import Sequence
from pathlib import Path

from ftswift.arguments.commands import ExportArguments
from ftswift.arguments.model import SourceOptions
from ftswift.checkpoint.finding import find_checkpoint
from ftswift.checkpoint.run_folder import writable_folder
from ftswift.errors import InputError
from ftswift.models.source import locate_model


def export_main(arguments: ExportArguments | Sequence[str]) -> Path:
    """Merges an adapter into its base model, and returns the new folder."""
    args = ExportArguments._of(arguments)
    checkpoint = find_checkpoint(args.ckpt_dir)
    if not checkpoint.is_adapter:
        raise InputError(f"{checkpoint.folder} is a whole model with no adapter to merge; use it as it is.")
    target = writable_folder(args.output_dir or f"{checkpoint.folder.resolve()}-merged", "--output_dir")
    if target.exists() and any(target.iterdir()):
        raise InputError(f"{target} already exists and is not empty; remove it or choose another --output_dir.")
    source = locate_model(checkpoint.weights_source(args._group(SourceOptions)))

    from ftswift.export.merge import merge_adapter

    merge_adapter(checkpoint, source, target, args.dtype)
    return target
