"""`sft_main`. torch is imported only once the flags, files and model name have proved good."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from ftswift.arguments.commands import SftArguments
from ftswift.arguments.data import ReaderOptions
from ftswift.arguments.evaluation import MetricOptions
from ftswift.arguments.hub import DEFAULT_STRATEGY, RepoOptions
from ftswift.arguments.model import ModelSourceOptions
from ftswift.arguments.saving import SaveOptions
from ftswift.checkpoint.resume.flag_checks import pinned_source, refuse_another_model, refuse_changed_flags
from ftswift.checkpoint.resume.recorded_flags import (
    changes,
    find_record,
    repeats_warm_start,
    with_recorded_engine,
    with_recorded_flags,
)
from ftswift.checkpoint.resume.resume_point import AUTO
from ftswift.checkpoint.resume.start import Start
from ftswift.checkpoint.run_folder import open_run_folder
from ftswift.data.conversation_reader import ConversationReader
from ftswift.data.dataset_splits import DatasetSplits
from ftswift.data.readers.sources import parse_spec
from ftswift.distributed.engines import engine_from_flags, main_process_logging, translate_backend_errors
from ftswift.distributed.launch import launch_ranks
from ftswift.evaluation.evaluator import GenerationEvaluator
from ftswift.evaluation.trajectories import read_trajectories
from ftswift.models.source import locate_model
from ftswift.publishing.push import open_publisher
from ftswift.publishing.targets import hubs_for_token, parse_targets
from ftswift.run.data_setup import load_data, read_data, split_data
from ftswift.storage.run_record import RunRecord
from ftswift.utils.errors import InputError
from ftswift.utils.hubs import use_hub_token
from ftswift.utils.text_files import read_text
from ftswift_backends.choice import Engine, engine_scope, init_distributed
from ftswift_backends.placement import Job, find_job, find_place
from ftswift_backends.ranks import Ranks
from ftswift_hub.upload_queue import Target


def sft_main(arguments: SftArguments | Sequence[str], *, callbacks: Sequence[Any] = ()) -> dict[str, Any]:
    """Fine-tunes a model. `arguments` may be a command line's words; `callbacks` are `TrainerCallback`s.

    Returns `output_dir`, `last_model_checkpoint`, `best_model_checkpoint` and `best_metric` (None without
    validation), `global_step`, `log_history`, `perf` (empty if the run had already finished) and `hub_urls`.
    A signal raises `TrainingInterrupted`, once the step is saved. With several processes, each returns the same.
    With `dry_run` it returns only `plan`, the text that the command prints.
    """
    given = SftArguments.parse(arguments)
    with translate_backend_errors():
        if not (find_job(given.nproc_per_node) or find_place()):
            given = with_recorded_engine(given)
        job = find_job(given.nproc_per_node)
        place = None if job else find_place()
        processes = job.processes * job.nodes if job else place.size if place else 1
        engine = engine_from_flags(given, processes)
        with _with_token(given):
            if given.dry_run:
                args = with_recorded_flags(given, find_record(given))
                return {"plan": _plan(args, engine_from_flags(args, processes), processes)}
            if job or (engine.zero is not None and place is None):  # DeepSpeed needs a launcher even for one process
                return launch_ranks(job or Job(processes=1), "sft", given, callbacks)
            ranks = init_distributed(engine, place)
            record = ranks.on_main_process(lambda: find_record(given))
        args = with_recorded_flags(given, record)
        with _with_token(args), main_process_logging(ranks):
            engine = engine_from_flags(args, processes)
            return _check_and_train(given, args, record, engine, ranks, callbacks)


def _targets(args: SftArguments) -> list[Target]:
    options, strategy = args.group(RepoOptions), args.push_hub_strategy or DEFAULT_STRATEGY
    return parse_targets(args.hub_model_id, args.use_hf, options, strategy, args.output_dir) if args.push_to_hub else []


def _with_token(args: SftArguments) -> AbstractContextManager[None]:
    read = [args.model or "", args.resume_from_checkpoint or "", *args.dataset, *args.val_dataset]
    return use_hub_token(args.hub_token, hubs_for_token(_targets(args), read, args.use_hf))


def _check_and_train(
    given: SftArguments,
    args: SftArguments,
    recorded: RunRecord | None,
    engine: Engine,
    ranks: Ranks,
    callbacks: Sequence[Any],
) -> dict[str, Any]:
    """`args` are the `given` flags, completed from the `recorded` ones."""
    read = ranks.main_process_first(lambda: read_data(args, streaming=args.streaming))
    if ranks.on_main_process(lambda: repeats_warm_start(args, read.files_digest)):
        args = args.replace(resume_from_checkpoint=AUTO, resume_only_model=False)
    new_tokens, targets, saving = _new_tokens(args.new_special_tokens), _targets(args), args.group(SaveOptions)
    with open_run_folder(saving, args.model, _inputs(args), ranks, only_model=args.resume_only_model) as folder:
        source, point = args.group(ModelSourceOptions), folder.resumes_from
        start = ranks.on_main_process(lambda: Start.at(point, args, read))
        earlier, only_model = start.record, start.only_model
        if earlier is not None:
            refuse_changed_flags(earlier, args, only_model=only_model)
            source = pinned_source(earlier, source)
        rows = split_data(read, args, held_out=start.held_out, trained_before=start.trained)
        evaluator = ranks.main_process_first(lambda: _assessment(args, rows))
        located = ranks.main_process_first(lambda: locate_model(source))
        with ranks.together():
            if ranks.is_main_process and earlier is not None and not (only_model and args.sft_type == "full"):
                refuse_another_model(earlier, located.identity)
            publisher = (
                open_publisher(
                    targets, folder, located, resume_from=args.resume_from_checkpoint, timeout=args.push_timeout
                )
                if targets and ranks.is_main_process
                else None
            )

        with _without_collecting():
            from ftswift.run.training import Inputs, train

        with engine_scope(engine), _collecting_only_new_objects():
            inputs = Inputs(rows, new_tokens, located, start, evaluator, changes(given, args, recorded))
            return train(args, inputs, engine, ranks, folder, publisher, callbacks)


def _plan(args: SftArguments, engine: Engine, processes: int) -> str:
    init_distributed(engine, None)
    rows = load_data(args, streaming=args.streaming)
    inputs = _new_tokens(args.new_special_tokens), locate_model(args.group(ModelSourceOptions)), _assessment(args, rows)
    with _without_collecting():
        from ftswift.run.dry_run.plan import plan_run
        from ftswift.run.dry_run.text import describe_plan

    with engine_scope(replace(engine, zero=None)):
        return describe_plan(plan_run(args, rows, *inputs, engine, processes))


def _assessment(args: SftArguments, rows: DatasetSplits) -> GenerationEvaluator | None:
    if not (args.predict_with_generate or args.eval_trajectories):
        return None
    steps = read_trajectories(args.eval_trajectories, ConversationReader(args.group(ReaderOptions), args.system))
    return GenerationEvaluator(args.group(MetricOptions), rows.validation if args.predict_with_generate else {}, steps)


@contextmanager
def _without_collecting() -> Iterator[None]:
    """Importing torch and transformers makes no garbage, and looking for it takes a fifth of the time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@contextmanager
def _collecting_only_new_objects() -> Iterator[None]:
    """Or each full collection would walk all that those imports made."""
    is_ours = gc.get_freeze_count() == 0
    if is_ours:
        gc.freeze()
    try:
        yield
    finally:
        if is_ours:
            gc.unfreeze()


def _inputs(args: SftArguments) -> list[Path]:
    named = [Path(name).expanduser() for name in (args.model, *args.additional_saved_files)]
    return named + [parse_spec(spec)[0] for spec in args.dataset + args.val_dataset + args.eval_trajectories]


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
