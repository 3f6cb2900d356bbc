"""From a run's checked input to its finished folder: tokenize, load the model, choose the path, train."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, replace
from datetime import datetime
from functools import partial
from typing import Any
from uuid import uuid4

import transformers

from ftswift.arguments.inference import DecodingOptions
from ftswift.arguments.trainer import SwiftOptions
from ftswift.checkpoint.manager import RunCheckpoints
from ftswift.checkpoint.resume import data_checks, flag_checks
from ftswift.checkpoint.run_folder import RunFolder
from ftswift.checkpoint.save.auxiliary_files import locate_additional_files
from ftswift.checkpoint.save.writer import CheckpointWriter
from ftswift.data.bad_rows import SkippableRowsError
from ftswift.data.pipeline import PreparedData
from ftswift.distributed.engines import resolve_deepspeed_config
from ftswift.evaluation.during_training import GenerationValidation
from ftswift.fast.path import build_tuned_path, is_ruled_out
from ftswift.models.loading import choose_dtype, get_auto_model_class
from ftswift.optim.muon import muon_class_and_kwargs
from ftswift.publishing.publisher import Publisher
from ftswift.run.context import RunContext
from ftswift.run.finish import finish_if_complete, finish_run, with_resume_command
from ftswift.run.inputs import RunInputs
from ftswift.run.memory_check import check_longest_row_fits
from ftswift.run.model_setup import prepare_model
from ftswift.run.objective_setup import build_objective
from ftswift.run.recorder import RunRecorder, build_record, start_date
from ftswift.run.run_trainer import RunTrainer
from ftswift.run.tokenization import as_dataset, prepare_data, with_mixing, with_sampling
from ftswift.run.training_arguments import build_training_arguments, count_steps
from ftswift.storage.file_names import SKIPPED_FILE
from ftswift.trainer.callbacks.early_stopping import EarlyStopping
from ftswift.trainer.callbacks.progress import ProgressLogger
from ftswift.trainer.path_selection import PathChoice
from ftswift.trainer.run_setup import RunSetup
from ftswift.utils import disk_space
from ftswift.utils.errors import InputError, TrainingInterrupted
from ftswift_backends.base import Backend
from ftswift_backends.choice import create_backend
from ftswift_backends.ranks import Ranks

logger = logging.getLogger(__name__)

SELF_CHECK_ROWS = 4


def train(
    inputs: RunInputs, ranks: Ranks, folder: RunFolder, publisher: Publisher | None, callbacks: Sequence[Any]
) -> dict[str, Any]:
    """Trains, and returns the run's results. Only the main process has a `publisher`, and a `folder` to resume from."""
    recipe, evaluator, earlier = inputs.recipe, inputs.evaluator, inputs.inherited.resumed_record
    date = earlier.date if earlier else ranks.on_main_process(lambda: start_date(inputs.args))
    inputs, data = ranks.main_process_first(partial(_tokenize, inputs, date))
    args, preprocessor, items = inputs.args, data.preprocessor, as_dataset(data.train, data, inputs.args)
    train_dataset = with_sampling(with_mixing(items, args), args, ranks.size)
    held_out = {} if args.skip_loss_eval else data.validation
    validation = {name: with_sampling(as_dataset(it, data, args), args) for name, it in held_out.items()}
    generation = _generation_validation(inputs, data)
    objective = ranks.main_process_first(partial(build_objective, inputs, data))

    backend = create_backend(inputs.engine, ranks)
    dtype = choose_dtype(next(iter(args.requested_dtypes()), "auto"), backend)
    build_arguments = partial(
        build_training_arguments,
        args,
        output_dir=folder.path,
        dtype=dtype,
        validation_names=list(validation),
        generation_metrics=evaluator.greater_is_better if evaluator else {},
        objective=objective,
        backend=backend,
        devices=backend.devices,
        deepspeed_config=resolve_deepspeed_config(
            inputs.engine, args, dtype=dtype, devices=backend.devices
        ).deepspeed_config,
    )
    training_args = build_arguments(whole_steps=args.galore_optim_per_parameter)
    total_steps = args.max_steps if args.streaming else count_steps(training_args, len(train_dataset), ranks.size)
    folder, total_steps = _check_resume(inputs, data, backend, folder, total_steps)
    results = ranks.on_main_process(lambda: finish_if_complete(args, folder, total_steps, publisher))
    if results is not None:
        return results
    for note in inputs.resume_notes:
        logger.info("%s", note)

    ranks.main_process_first(partial(_download_model, inputs, folder))
    run = RunContext(
        inputs=inputs,
        data=data,
        datasets=[items, *validation.values()],
        backend=backend,
        dtype=dtype,
        training_args=training_args,
        folder=folder.path,
        run_id=earlier.run_id if earlier else ranks.broadcast(uuid4().hex[:16]),
        frozen_models=dict(earlier.lineage.frozen_models) if earlier else {},
    )
    own_callbacks = recipe.set_up(objective, run)
    model = prepare_model(inputs, preprocessor, dtype, backend, training_args)
    data.show(folder.path / SKIPPED_FILE)
    options = replace(args.swift_options(), objective=objective)
    if earlier and options.fast_path and options.token_budget in (None, earlier.flags.get("token_budget")):
        options = replace(options, token_budget=earlier.token_budget or options.token_budget)
    with run.autocast():
        choice = _choose_path(model, options, training_args, backend, data, total_steps * (args.torch_compile is None))
        if args.max_length is None:
            batch_size = training_args.per_device_train_batch_size * ranks.size // backend.devices
            check_longest_row_fits(data.longest_row, model, choice, args, backend, batch_size)

    token_budget = choice.path.limits.budget if choice.path else options.token_budget
    recorder = RunRecorder(build_record(run, date, token_budget), data)
    checkpoints = RunCheckpoints(
        folder=folder,
        source=inputs.source,
        vision=preprocessor.vision,
        current_record=recorder.current_record,
        has_user_callbacks=bool(callbacks),
    )
    early_stopping = [EarlyStopping(args.early_stopping_patience)] if args.early_stopping_patience else []
    trainer = RunTrainer(
        model,
        build_arguments(whole_steps=True) if choice.loads_whole_steps else training_args,
        data_collator=run.collate,
        train_dataset=train_dataset,
        eval_dataset=validation if len(validation) > 1 else next(iter(validation.values()), () if generation else None),
        processing_class=preprocessor.tokenizer,
        callbacks=[recorder, *early_stopping, *own_callbacks, *callbacks],
        swift_options=options,
        run_setup=RunSetup(
            backend=backend,
            path_choice=choice,
            on_budget_change=recorder.set_token_budget,
            checkpoints=checkpoints,
            extra_validation=generation,
        ),
        run_publisher=publisher,
        batch_size=training_args.per_device_train_batch_size,
    )
    if args.optim == "muon":  # Seq2SeqTrainer does not take it as an argument
        trainer.optimizer_cls_and_kwargs = muon_class_and_kwargs(model, training_args)
    with ranks.together():
        if folder.replaced:
            writer = CheckpointWriter(options=options, source=inputs.source).for_model(model, folder.path)
            size = writer.size(trainer.args, preprocessor.tokenizer)
            disk_space.require_space_for_checkpoint(folder.path, size, reclaimed=folder.replaced_bytes)
            folder.remove_replaced()
    try:
        _train_with_progress(trainer, folder)
    except TrainingInterrupted as stop:
        # The ranks wait here for the main process's last push: a launcher ends them all once one has gone.
        raise ranks.broadcast(with_resume_command(stop, recipe.name, args, folder)) from None
    return ranks.on_main_process(lambda: finish_run(args, folder, asdict(trainer.state), trainer.perf, publisher))


def _tokenize(inputs: RunInputs, date: datetime) -> tuple[RunInputs, PreparedData]:
    """A row that only this release finds bad does not stop a run that an earlier release began. It is listed."""
    args, earlier = inputs.args, inputs.inherited.resumed_record
    prepare = partial(
        prepare_data,
        rows=inputs.rows,
        source=inputs.source,
        date=date,
        new_tokens=inputs.new_tokens,
        engine=inputs.engine,
    )
    try:
        return inputs, prepare(args)
    except SkippableRowsError:
        if not (earlier and data_checks.has_same_inputs(earlier, args, inputs.rows)):
            raise
    args = args.replace(skip_bad_rows=True)
    return replace(inputs, args=args), prepare(args)


def _generation_validation(inputs: RunInputs, data: PreparedData) -> GenerationValidation | None:
    if inputs.evaluator is None:
        return None
    return GenerationValidation.build(
        inputs.evaluator,
        data.preprocessor,
        inputs.new_tokens,
        decoding=inputs.args.group(DecodingOptions),
        max_new_tokens=inputs.args.max_new_tokens,
        batch_size=inputs.args.eval_batch_size,
        skip_bad_rows=inputs.args.skip_bad_rows,
    )


def _check_resume(
    inputs: RunInputs, data: PreparedData, backend: Backend, folder: RunFolder, total_steps: int
) -> tuple[RunFolder, int]:
    """Checks that the ranks agree with each other and with the resumed run. Returns the folder and steps to use."""
    ranks, args, earlier = backend.ranks, inputs.args, inputs.inherited.resumed_record
    if len(set(ranks.all_gather((data.digest, data.validation_digest, total_steps)))) > 1:
        raise InputError("The machines have different rows or flags. Give each the same files and the same command.")
    if earlier is not None:
        flag_checks.check_same_step_size(earlier, args.to_dict(), backend.devices)
        with ranks.together():
            if point := folder.resumes_from:
                point = data_checks.check_same_data(point, earlier, args, data, inputs.source)
                total_steps = data_checks.resumed_total_steps(point, earlier, args.to_dict(), total_steps)
                folder = replace(folder, resumes_from=point)
    return folder, total_steps


def _download_model(inputs: RunInputs, folder: RunFolder) -> None:
    source, additional_files = inputs.source, inputs.args.additional_saved_files
    source.fetch_files(additional_files)
    locate_additional_files(additional_files, source.folder, folder.path)
    get_auto_model_class(source)  # which refuses a model of another kind before its download
    source.fetch_weights()


def _choose_path(
    model: Any, options: SwiftOptions, training_args: Any, backend: Backend, data: PreparedData, compile_over_steps: int
) -> PathChoice:
    if backend.shards_weights or backend.is_lazy:
        waits = not is_ruled_out(model, options, training_args, backend, data.longest_row)
        return PathChoice(waits_for_engine=waits, joins_batches=training_args.gradient_accumulation_steps > 1)
    path = build_tuned_path(
        model,
        options,
        training_args,
        backend,
        sample_rows=[data.examples[row]["input_ids"] for row in range(min(len(data.examples), SELF_CHECK_ROWS))],
        longest_row=data.longest_row,
        vision=data.preprocessor.vision,
        compile_over_steps=compile_over_steps,
    )
    return PathChoice(path)


def _train_with_progress(trainer: RunTrainer, folder: RunFolder) -> None:
    for stock in (transformers.ProgressCallback, transformers.PrinterCallback):
        trainer.remove_callback(stock)
    trainer.add_callback(progress := ProgressLogger())
    logger.info("Training in %s, %d rows a step.", folder.path, trainer.get_total_train_batch_size(trainer.args))
    try:
        trainer.train()
    finally:
        progress.close()
