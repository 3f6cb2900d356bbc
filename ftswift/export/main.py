"""`export_main`. torch is imported only once the input has proved good."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path

from ftswift.arguments.commands import ExportArguments
from ftswift.arguments.hub import RepoOptions
from ftswift.arguments.model import SourceOptions
from ftswift.checkpoint.finding import Checkpoint, find_checkpoint
from ftswift.checkpoint.run_folder import writable_folder
from ftswift.errors import InputError
from ftswift.hubs import names_a_repo, with_token
from ftswift.models.source import locate_model
from ftswift.publishing.publisher import Model
from ftswift.publishing.pushing import push_model
from ftswift.publishing.targets import connect, name_targets, token_hubs

logger = logging.getLogger(__name__)


def export_main(arguments: ExportArguments | Sequence[str]) -> Path:
    """Merges an adapter into its base model, pushes the result, or both. Returns the result's folder."""
    args = ExportArguments._of(arguments)
    repos = args.hub_model_id or [Path(args.output_dir or ".").resolve().name]
    targets = name_targets(repos, args.use_hf, args._group(RepoOptions), None) if args.push_to_hub else []
    with with_token(args.hub_token, token_hubs(targets, [args.ckpt_dir, args.model or ""], args.use_hf)):
        checkpoint = find_checkpoint(args.ckpt_dir)
        result = _merged_folder(args, checkpoint) if args.merge_lora else checkpoint.folder
        source = locate_model(checkpoint.weights_source(args._group(SourceOptions))) if args.merge_lora else None
        targets = connect(targets)
        if source is not None:
            from ftswift.export.merge import merge_adapter

            merge_adapter(checkpoint, source, result, args.dtype)
        if targets:
            for url in push_model(Model(folder=result, trained=checkpoint.folder), targets, args.push_timeout):
                logger.info("It is at %s", url)
    return result


def _merged_folder(args: ExportArguments, checkpoint: Checkpoint) -> Path:
    if not checkpoint.is_adapter:
        raise InputError(f"{checkpoint.folder} is a whole model with no adapter to merge; use it as it is.")
    # Not beside a checkpoint that is in a hub's cache.
    beside = (
        re.split("[:/]", args.ckpt_dir.rstrip("/"))[-1] if names_a_repo(args.ckpt_dir) else checkpoint.folder.resolve()
    )
    target = writable_folder(args.output_dir or f"{beside}-merged", "--output_dir")
    if target.exists() and any(target.iterdir()):
        raise InputError(f"{target} already exists and is not empty; remove it or choose another --output_dir.")
    return target
