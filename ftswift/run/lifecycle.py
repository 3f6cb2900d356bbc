"""The life of any run: launch the ranks, check the input, open the folder, then train or plan.

torch is imported only once the flags, files and model name have proved good, so most errors come at once.
"""

import shlex
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from ftswift.arguments.command_line import as_arguments
from ftswift.arguments.hub import DEFAULT_STRATEGY, RepoOptions
from ftswift.arguments.model import ModelSourceOptions
from ftswift.arguments.peer_defaults import log_differing_defaults, with_peer_defaults
from ftswift.arguments.saving import SaveOptions
from ftswift.arguments.task import ONLINE_TYPES, Task
from ftswift.arguments.train import TrainArguments
from ftswift.checkpoint.resume import flag_checks, recorded_flags
from ftswift.checkpoint.resume.inherited import InheritedState
from ftswift.checkpoint.resume.repeat import with_original_flags
from ftswift.checkpoint.resume.resume_point import AUTO
from ftswift.checkpoint.run_folder import open_run_folder
from ftswift.distributed.engines import engine_from_flags, main_process_logging, translate_backend_errors
from ftswift.distributed.launch import launch_ranks
from ftswift.models.source import ModelSource, locate_model
from ftswift.publishing.push import open_publisher
from ftswift.publishing.targets import hubs_for_token, parse_targets
from ftswift.run.data_setup import load_data, read_data, split_data
from ftswift.run.inputs import RunInputs, build_evaluator, input_paths, read_new_tokens
from ftswift.run.recipe import Recipe
from ftswift.storage.file_names import FINAL_MODEL
from ftswift.storage.foreign_adapters import read_trainable_config
from ftswift.storage.lookup import is_sharded
from ftswift.storage.run_record import RunRecord
from ftswift.utils.errors import InputError
from ftswift.utils.garbage_collection import gc_disabled, gc_frozen
from ftswift.utils.hubs import use_hub_token
from ftswift_backends.choice import Engine, engine_scope, init_distributed
from ftswift_backends.placement import Job, find_job, find_rank_info
from ftswift_backends.ranks import Ranks
from ftswift_hub.upload_queue import Target


def run_recipe(
    recipe: Recipe, arguments: TrainArguments | Sequence[str], callbacks: Sequence[Any] = ()
) -> dict[str, Any]:
    """Runs a training method from its arguments or a command line's words, and returns what `sft_main` describes."""
    given = recorded_flags.with_link_followed(as_arguments(recipe.arguments, arguments))
    with given.flags_as_typed(), translate_backend_errors():
        is_alone = not (find_job(given.nproc_per_node) or find_rank_info())
        given = with_original_flags(given, recipe.name, takes_engine=is_alone)
        if is_alone:
            given = recorded_flags.with_recorded_engine(given)
        job = find_job(given.nproc_per_node)
        rank_info = None if job else find_rank_info()
        processes = job.processes * job.nodes if job else rank_info.size if rank_info else 1
        engine = engine_from_flags(given, processes)
        with _using_hub_token(given):
            if given.dry_run:
                return {"plan": _plan(recipe, *_look_up_start(given, Ranks()), processes)}
            # DeepSpeed needs a launcher even for one process.
            if job or (engine.deepspeed_config is not None and rank_info is None):
                return launch_ranks(job or Job(processes=1), recipe.name, given, callbacks)
            ranks = init_distributed(engine, rank_info)
            given, record = _look_up_start(given, ranks)
        with main_process_logging(ranks):
            args = _complete_arguments(recipe, given, record, processes)
            with _using_hub_token(args):
                engine = engine_from_flags(args, processes)
                return _check_and_train(recipe, given, args, record, engine, ranks, callbacks)


def _look_up_start(given: TrainArguments, ranks: Ranks) -> tuple[TrainArguments, RunRecord | None]:
    """Finds the record of the checkpoint to start from. Without one, an adapter's own config completes the flags."""
    if record := ranks.on_main_process(lambda: recorded_flags.find_record(given)):
        return given, record
    return given.with_defaults(ranks.on_main_process(lambda: recorded_flags.find_adapter_flags(given))), None


def _complete_arguments(
    recipe: Recipe, given: TrainArguments, record: RunRecord | None, processes: int
) -> TrainArguments:
    if record is not None and not given.resume_only_model:
        flag_checks.check_same_recipe(record, recipe.name)
    args = recorded_flags.with_recorded_flags(given, record)
    _check_engine(args, engine_from_flags(args, processes))
    args.log_accepted_flags()
    if record is None or given.resume_only_model:
        log_differing_defaults(args, processes)
        args = with_peer_defaults(args, processes).with_method_defaults()
    return args.fitted_to(processes)


def _check_engine(args: TrainArguments, engine: Engine) -> None:
    method = getattr(args, "rlhf_type", None)
    if method in ONLINE_TYPES and (engine.is_xla or engine.is_zero_3 or engine.kind == "fsdp"):
        name = "XLA" if engine.is_xla else "ZeRO-3" if engine.is_zero_3 else "FSDP2"
        raise InputError(
            f"--rlhf_type {method} cannot run on {name}: it samples with a whole model on each device, in shapes that "
            "vary. Use DDP or ZeRO-2."
        )
    if engine.is_xla and Task.of(args.to_dict()) != Task():
        what = f"--rlhf_type {method}" if method else "--task_type seq_cls"
        raise InputError(f"{what} cannot run on XLA, which would compile each step anew. Use DDP, FSDP2 or DeepSpeed.")


def _check_and_train(
    recipe: Recipe,
    given: TrainArguments,
    args: TrainArguments,
    record: RunRecord | None,
    engine: Engine,
    ranks: Ranks,
    callbacks: Sequence[Any],
) -> dict[str, Any]:
    """`args` are the `given` flags, completed from the `record` of the run that is resumed."""
    rows = ranks.main_process_first(lambda: read_data(args, streaming=args.streaming, keep_columns=recipe.columns))
    if ranks.on_main_process(lambda: recorded_flags.repeats_warm_start(args, rows.files_digest)):
        args = args.replace(resume_from_checkpoint=AUTO, resume_only_model=False)
    new_tokens, targets, saving = read_new_tokens(args.new_special_tokens), _push_targets(args), args.group(SaveOptions)
    with open_run_folder(saving, args.model, input_paths(args), ranks, only_model=args.resume_only_model) as folder:
        inherited = ranks.on_main_process(
            lambda: InheritedState.read(folder.resumes_from, rows, args.dataset_test_ratio, args.dataset_seed)
        )
        model_options, earlier = args.group(ModelSourceOptions), inherited.record
        if earlier is not None:
            flag_checks.check_fixed_flags(earlier, args, only_model=inherited.only_model)
            model_options = flag_checks.pin_model_revision(earlier, model_options)
        splits = split_data(rows, args, held_out=inherited.held_out_hashes, trained_before=inherited.trained_hashes)
        evaluator = ranks.main_process_first(lambda: build_evaluator(args, splits))
        source, publisher = ranks.main_process_first(lambda: _locate_base(model_options, args)), None
        with ranks.together():
            if ranks.is_main_process and earlier is not None and not (inherited.only_model and args.sft_type == "full"):
                flag_checks.check_same_model(earlier, source.identity)
            if ranks.is_main_process and targets:
                resume_from, timeout = args.resume_from_checkpoint, args.push_timeout
                publisher = open_publisher(targets, folder, source, resume_from=resume_from, timeout=timeout)
        inputs = RunInputs(
            recipe=recipe,
            args=args,
            engine=engine,
            rows=splits,
            new_tokens=new_tokens,
            source=source,
            evaluator=evaluator,
            inherited=inherited,
            resume_notes=recorded_flags.describe_changes(given, args, record),
        )
        with gc_disabled():
            from ftswift.run.training import train

        with engine_scope(engine), gc_frozen():
            return train(inputs, ranks, folder, publisher, callbacks)


def _plan(recipe: Recipe, given: TrainArguments, record: RunRecord | None, processes: int) -> str:
    args = _complete_arguments(recipe, given, record, processes)
    engine = engine_from_flags(args, processes)
    adapter = None if record else recorded_flags.find_foreign_adapter(given)
    init_distributed(engine, None)
    rows = load_data(args, streaming=args.streaming, keep_columns=recipe.columns)
    inputs = RunInputs(
        recipe=recipe,
        args=args,
        engine=engine,
        rows=rows,
        new_tokens=read_new_tokens(args.new_special_tokens),
        source=_locate_base(args.group(ModelSourceOptions), args),
        evaluator=build_evaluator(args, rows),
        inherited=InheritedState(adapter_config=read_trainable_config(adapter) if adapter else None),
    )
    with gc_disabled():
        from ftswift.run.dry_run.plan import plan_run
        from ftswift.run.dry_run.text import describe_plan

    with engine_scope(replace(engine, deepspeed_config=None)):
        return describe_plan(plan_run(inputs, processes))


def _locate_base(options: ModelSourceOptions, args: TrainArguments) -> ModelSource:
    source = replace(locate_model(options), head=Task.of(args.to_dict()).head)
    if is_sharded(source.folder):  # each rank would consolidate it, and no stock library could load an adapter's base
        raise InputError(
            f"--model {options.model} is a sharded checkpoint. Name its run's {FINAL_MODEL}, or first run: "
            f"ftswift export --ckpt_dir {shlex.quote(str(source.folder))} --to_hf"
        )
    return source


def _push_targets(args: TrainArguments) -> list[Target]:
    options, strategy = args.group(RepoOptions), args.push_hub_strategy or DEFAULT_STRATEGY
    return parse_targets(args.hub_model_id, args.use_hf, options, strategy, args.output_dir) if args.push_to_hub else []


def _using_hub_token(args: TrainArguments) -> AbstractContextManager[None]:
    read = [args.model or "", args.resume_from_checkpoint or "", *args.dataset, *args.val_dataset]
    return use_hub_token(args.hub_token, hubs_for_token(_push_targets(args), read, args.use_hf))
