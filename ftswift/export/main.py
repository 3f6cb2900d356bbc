"""`export_main`, the entry point of `ftswift export`. torch is imported only once the input has been checked."""

import logging
import re
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ftswift.arguments.command_line import as_arguments
from ftswift.arguments.commands import ExportArguments
from ftswift.arguments.export import ExportOutputOptions, MergeOptions
from ftswift.arguments.hub import RepoOptions
from ftswift.arguments.model import ModelSourceOptions, QuantizationOptions
from ftswift.export.gguf_tools import require_gguf_tools
from ftswift.export.output_folder import find_foreign_files
from ftswift.models.saved_head import with_saved_head
from ftswift.models.source import ModelSource, locate_model
from ftswift.publishing.privacy import is_private_run, is_private_source, keep_targets_private
from ftswift.publishing.publisher import ModelToPush
from ftswift.publishing.push import push_model
from ftswift.publishing.targets import connect_targets, hubs_for_token, parse_targets, refuse_other_runs
from ftswift.storage.checkpoint_list import enclosing_checkpoint
from ftswift.storage.holds import hold_checkpoint
from ftswift.storage.lookup import Checkpoint, is_sharded, open_checkpoint
from ftswift.utils.errors import InputError
from ftswift.utils.hubs import is_repo_reference, use_hub_token
from ftswift.utils.paths import require_writable_folder

logger = logging.getLogger(__name__)


class ExportedFolder(type(Path())):  # type: ignore[misc]  # before Python 3.12, Path itself takes no subclass
    """The path of an export's result."""

    hub_pushes: Sequence[dict[str, Any]] = ()
    """Each `repo` that it was pushed to, with its `url`, `commit` and `tag`."""


def export_main(arguments: ExportArguments | Sequence[str]) -> ExportedFolder:
    """Merges an adapter into its base model, converts to GGUF, pushes, or all three. Returns the result's folder."""
    args = as_arguments(ExportArguments, arguments)
    args.log_accepted_flags()
    with args.flags_as_typed():
        return _export(args)


def _export(args: ExportArguments) -> ExportedFolder:
    require_gguf_tools(args.group(ExportOutputOptions))
    repos, options = args.hub_model_id, args.group(RepoOptions)
    targets = parse_targets(repos, args.use_hf, options, None, args.output_dir) if args.push_to_hub else []
    hubs = hubs_for_token(targets, [args.ckpt_dir, args.model or ""], args.use_hf)
    with use_hub_token(args.hub_token, hubs), open_checkpoint(args.ckpt_dir) as checkpoint, ExitStack() as stack:
        is_private = is_private_run(checkpoint.folder) or is_private_source(args.ckpt_dir)
        targets = keep_targets_private(targets, is_private)
        if not args.writes_files():
            result, targets = checkpoint.folder, connect_targets(targets)
        else:
            _check_merge(args, checkpoint)
            source = with_saved_head(
                locate_model(checkpoint.weights_source(args.group(ModelSourceOptions))), checkpoint
            )
            if source.head and (args.to_gguf or args.to_ollama):
                raise InputError(f"{checkpoint.folder} is a classifier, and GGUF files are for models that generate.")
            quantization = _training_quantization(args, checkpoint, source)
            stack.enter_context(hold_checkpoint(source.folder))  # the base may be a live run's checkpoint too
            result, targets = _result_folder(args, checkpoint, source.folder), connect_targets(targets)
            refuse_other_runs(targets, [checkpoint.record.run_id] if checkpoint.record else [])

            from ftswift.export.writer import write_export

            output, merging = args.group(ExportOutputOptions), args.group(MergeOptions)
            stored_as = args.group(QuantizationOptions) if args.quant_method else None
            write_export(
                checkpoint, source, result, output, merging, quantization, stored_as=stored_as, is_private=is_private
            )
        exported, model = ExportedFolder(result), ModelToPush(folder=result, trained=checkpoint.folder)
        exported.hub_pushes = push_model(model, targets, args.push_timeout) if targets else []
    for pushed in exported.hub_pushes:
        logger.info("The model is at %s", pushed["url"])
    return exported


def _check_merge(args: ExportArguments, checkpoint: Checkpoint) -> None:
    has_shards = is_sharded(checkpoint.folder)
    if args.to_hf and not has_shards:
        advice = "give --merge_lora true to merge it" if checkpoint.is_adapter else "use it as it is"
        raise InputError(f"--to_hf is for sharded checkpoints, and {checkpoint.folder} is not one; {advice}.")
    if has_shards and args.quant_method:
        raise InputError(f"{checkpoint.folder} is sharded; first export it with --to_hf, and then quantize that.")
    if not checkpoint.is_adapter:
        if args.merge_lora:
            advice = "--to_hf writes it as plain safetensors" if has_shards else "use it as it is"
            raise InputError(f"{checkpoint.folder} is a full model with no adapter to merge; {advice}.")
        args.reject_merge_flags("on a full model")


def _training_quantization(args: ExportArguments, checkpoint: Checkpoint, source: ModelSource) -> QuantizationOptions:
    stored_bits = source.bitsandbytes_bits
    given = QuantizationOptions() if args.quant_method else args.group(QuantizationOptions)
    quantization = checkpoint.quantization(given, base_is_quantized=bool(stored_bits))
    if stored_bits and (given.quantization_bit or args.dequantize is not None):
        raise InputError(
            f"{source.identity.name} is stored in {stored_bits} bits, and a merge takes its dequantized values. Leave "
            "out --quantization_bit and --dequantize, or give --model the unquantized one."
        )
    if args.dequantize and not quantization.quantization_bit:
        raise InputError(
            f"--dequantize has no effect: {checkpoint.folder} does not say that its base was quantized. "
            "If it was, add --quantization_bit."
        )
    if given.quantization_bit:  # ms-swift's flag of this name asks for a quantized result
        logger.warning(
            "--quantization_bit says how the base was quantized in training. The merged weights are not quantized; "
            "--quant_method bnb would do that."
        )
    return quantization


def _result_folder(args: ExportArguments, checkpoint: Checkpoint, base: Path) -> Path:
    folder = checkpoint.folder.resolve()
    if is_repo_reference(args.ckpt_dir):  # not beside a checkpoint that is in a hub's cache
        stem = re.split("[:/]", args.ckpt_dir.rstrip("/"))[-1]
    else:
        stem = f"{folder.parent}-{folder.name}" if enclosing_checkpoint(folder.parent) else str(folder)
    suffix = args.quant_method or ("merged" if checkpoint.is_adapter else "hf" if args.to_hf else "gguf")
    target = require_writable_folder(args.output_dir or f"{stem}-{suffix}", "--output_dir")
    if place := enclosing_checkpoint(target):
        raise InputError(f"--output_dir {target}: {place} is for a checkpoint, which rotation removes. Choose another.")
    if target.resolve() == Path.cwd() or target.is_mount():
        raise InputError(f"--output_dir {target} cannot be replaced in one step; name a new folder inside it.")
    if not (target.exists() and any(target.iterdir())):
        return target
    if not args.overwrite_output_dir:
        raise InputError(f"{target} already exists. Choose another --output_dir, or add --overwrite_output_dir.")
    if target.resolve() in (base.resolve(), checkpoint.folder.resolve()):
        raise InputError(f"{target} is what this export reads; choose another --output_dir.")
    if foreign := find_foreign_files(target):
        raise InputError(
            f"{target} holds {foreign[0]}, which no export wrote as it is now. Move it, or choose another --output_dir."
        )
    return target
