"""`sft_main`. torch is imported only once the flags, files and model name have proved good."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ftswift.arguments.commands import SftArguments
from ftswift.arguments.data import DatasetOptions, ValidationOptions
from ftswift.arguments.model import SourceOptions
from ftswift.arguments.trainer import SaveOptions
from ftswift.checkpoint.resuming import pinned_source, refuse_changed_flags
from ftswift.checkpoint.run_folder import plan_run_folder
from ftswift.data.selection import parse_spec, select_rows
from ftswift.errors import InputError
from ftswift.models.source import locate_model


def sft_main(arguments: SftArguments | Sequence[str], *, callbacks: Sequence[Any] = ()) -> dict[str, Any]:
    """Fine-tunes a model. `arguments` may be a command line's words; `callbacks` are `TrainerCallback`s.

    Returns `output_dir`, `last_model_checkpoint`, `best_model_checkpoint` and `best_metric` (None without
    validation), `global_step`, `log_history` and `perf`.
    """
    args = SftArguments._of(arguments)
    if os.environ.get("WORLD_SIZE", "1") != "1" or os.environ.get("NPROC_PER_NODE", "1") != "1":
        raise InputError("This version trains in one process; start it without torchrun, WORLD_SIZE or NPROC_PER_NODE.")
    rows = select_rows(args._group(DatasetOptions), args._group(ValidationOptions), args.system)
    inputs = [
        Path(args.model).expanduser(),
        *(parse_spec(spec)[0] for spec in args.dataset + args.val_dataset),
    ]
    folder = plan_run_folder(args._group(SaveOptions), args.model, inputs)
    source = args._group(SourceOptions)
    if folder.resumes_from is not None and (record := folder.resumes_from.record) is not None:
        refuse_changed_flags(record, args)
        source = pinned_source(record, source)
    located = locate_model(source)

    from ftswift.trainer.run import train

    return train(args, rows, located, folder, callbacks)
