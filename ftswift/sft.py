"""`sft_main`. torch is imported only once the flags, files and model name have proved good."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ftswift.arguments.commands import SftArguments
from ftswift.arguments.hub import DEFAULT_STRATEGY, RepoOptions
from ftswift.arguments.model import SourceOptions
from ftswift.arguments.saving import SaveOptions
from ftswift.checkpoint.record import RunRecord
from ftswift.checkpoint.resuming import pinned_source, refuse_another_model, refuse_changed_flags
from ftswift.checkpoint.run_folder import choose_run_folder, plan_run
from ftswift.checkpoint.store import CheckpointStore
from ftswift.data.selection import select_rows
from ftswift.data.sources import parse_spec
from ftswift.errors import InputError
from ftswift.hubs import with_token
from ftswift.models.source import locate_model
from ftswift.publishing.publisher import Publisher
from ftswift.publishing.targets import connect, name_targets, token_hubs
from ftswift.textfile import read_text
from ftswift_hub.outbox import Target


def sft_main(arguments: SftArguments | Sequence[str], *, callbacks: Sequence[Any] = ()) -> dict[str, Any]:
    """Fine-tunes a model. `arguments` may be a command line's words; `callbacks` are `TrainerCallback`s.

    Returns `output_dir`, `last_model_checkpoint`, `best_model_checkpoint` and `best_metric` (None without
    validation), `global_step`, `log_history`, `perf` (empty if the run had already finished) and `hub_urls`.
    A signal raises `TrainingInterrupted`, once the step is saved.
    """
    args = SftArguments._of(arguments)
    if os.environ.get("WORLD_SIZE", "1") != "1" or os.environ.get("NPROC_PER_NODE", "1") != "1":
        raise InputError("This version trains in one process; start it without torchrun, WORLD_SIZE or NPROC_PER_NODE.")
    repos = args.hub_model_id or [Path(args.output_dir or ".").resolve().name]
    strategy = args.push_hub_strategy or DEFAULT_STRATEGY
    targets = name_targets(repos, args.use_hf, args._group(RepoOptions), strategy) if args.push_to_hub else []
    read = [args.model, args.resume_from_checkpoint or "", *args.dataset, *args.val_dataset]
    with with_token(args.hub_token, token_hubs(targets, read, args.use_hf)):
        return _check_and_train(args, targets, callbacks)


def _check_and_train(args: SftArguments, targets: Sequence[Target], callbacks: Sequence[Any]) -> dict[str, Any]:
    rows = select_rows(args, streaming=args.streaming)
    new_tokens = _new_tokens(args.new_special_tokens)
    saving, only_model = args._group(SaveOptions), args.resume_only_model
    store = CheckpointStore(choose_run_folder(saving, args.model, only_model=only_model))
    with store.opened():
        folder = plan_run(store, saving, _inputs(args), only_model=only_model)
        source = args._group(SourceOptions)
        earlier = RunRecord.read(folder.resumes_from.folder) if folder.resumes_from else None
        if earlier is not None:
            refuse_changed_flags(earlier, args)
            source = pinned_source(earlier, source)
        located = locate_model(source)
        if earlier is not None and not (only_model and args.sft_type == "full"):
            refuse_another_model(earlier, located.identity)

        publisher = Publisher(folder.path, connect(targets), args.push_timeout) if targets else None

        from ftswift.trainer.run import train

        return train(args, rows, new_tokens, located, folder, None if only_model else earlier, publisher, callbacks)


def _inputs(args: SftArguments) -> list[Path]:
    named = [Path(name).expanduser() for name in (args.model, *args.additional_saved_files)]
    return named + [parse_spec(spec)[0] for spec in args.dataset + args.val_dataset]


def _new_tokens(given: Sequence[str]) -> list[str]:
    tokens = [
        token
        for word in given
        for token in (read_text(Path(word)).split() if word.lower().endswith(".txt") else [word])
    ]
    if given and not (tokens and all(token.strip() for token in tokens)):
        raise InputError("--new_special_tokens has an empty token or file; give tokens such as '<tool>'.")
    if joined := next((token for token in tokens if ">,<" in token), None):
        raise InputError(f"--new_special_tokens {joined!r} would be one token; put spaces between them, not commas.")
    return [*dict.fromkeys(tokens)]
