"""One `sft` run, from checked input to a finished folder."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, replace
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple
from uuid import uuid4

import torch

from ftswift.arguments.commands import SftArguments
from ftswift.arguments.trainer import SwiftOptions
from ftswift.checkpoint.resume.data_checks import steps_of_run, with_corrections
from ftswift.checkpoint.resume.flag_checks import has_same_inputs, refuse_another_step_size
from ftswift.checkpoint.resume.start import Start
from ftswift.checkpoint.run_folder import RunFolder
from ftswift.checkpoint.save.auxiliary_files import locate_additional_files
from ftswift.data.bad_rows import SkippableRowsError
from ftswift.data.collation import PaddingCollator
from ftswift.data.dataset_splits import DatasetSplits
from ftswift.data.pipeline import PreparedData
from ftswift.distributed.engines import resolve_deepspeed_config
from ftswift.evaluation.during_training import Generating
from ftswift.evaluation.evaluator import GenerationEvaluator
from ftswift.fast.path import build_tuned_path, is_ruled_out
from ftswift.models.loading import DTYPES, choose_dtype, get_auto_model_class
from ftswift.models.source import ModelSource
from ftswift.models.weight_files import sample_stored_weights
from ftswift.publishing.publisher import Publisher
from ftswift.run.finish import conclude, conclude_if_finished, with_resume_command
from ftswift.run.memory_check import require_room_for_row
from ftswift.run.model_setup import prepare_model
from ftswift.run.run_trainer import PathChoice, RunFiles, RunTrainer
from ftswift.run.tokenization import prepare_data
from ftswift.run.training_arguments import build_training_arguments, count_steps
from ftswift.storage.file_names import SKIPPED_FILE
from ftswift.storage.run_record import RunRecord
from ftswift.trainer.callbacks.early_stopping import EarlyStopping
from ftswift.utils.errors import InputError, TrainingInterrupted
from ftswift_backends.base import Backend
from ftswift_backends.choice import Engine, create_backend
from ftswift_backends.ranks import Ranks

logger = logging.getLogger(__name__)

SAMPLE_ROWS = 4


class Inputs(NamedTuple):
    rows: DatasetSplits
    new_tokens: Sequence[str]
    source: ModelSource
    start: Start
    evaluator: GenerationEvaluator | None
    news: Sequence[str]
    """What a resume says of its flags, once nothing is left to refuse."""


def train(
    args: SftArguments,
    inputs: Inputs,
    engine: Engine,
    ranks: Ranks,
    folder: RunFolder,
    publisher: Publisher | None,
    callbacks: Sequence[Any],
) -> dict[str, Any]:
    """Only the leader has a `publisher`, and a `folder` that says what to resume."""
    rows, new_tokens, source, start, evaluator, news = inputs
    earlier = start.continued
    date = earlier.date if earlier else ranks.broadcast(datetime.now().replace(microsecond=0))
    args, data = ranks.main_process_first(partial(_prepare_data, args, inputs, date, engine))
    text, validation = data.preprocessor, data.validation
    generating = Generating.of(args, evaluator, text, new_tokens, takes_loss=bool(validation)) if evaluator else None
    backend = create_backend(engine, ranks)
    dtype = choose_dtype(next(iter(args.requested_dtypes()), "auto"), backend)
    arguments_for = partial(
        build_training_arguments,
        args,
        output_dir=folder.path,
        dtype=dtype,
        validation_names=[] if args.skip_loss_eval else list(validation),
        generated=evaluator.greater_is_better if evaluator else {},
        backend=backend,
        devices=backend.devices,
        zero=resolve_deepspeed_config(engine, args, dtype=dtype, devices=backend.devices).zero,
    )
    training_arguments = arguments_for(whole_steps=args.galore_optim_per_parameter)
    total_steps = args.max_steps if args.streaming else count_steps(training_arguments, len(data.train), ranks.size)
    if len(set(ranks.all_gather((data.digest, data.validation_digest, total_steps)))) > 1:
        raise InputError("The machines have different rows or flags. Give each the same files and the same command.")
    if earlier is not None:
        refuse_another_step_size(earlier, args, backend.devices)
        with ranks.together():
            if point := folder.resumes_from:
                point = with_corrections(point, earlier, args, data, source)
                folder = replace(folder, resumes_from=point)
                total_steps = steps_of_run(point, earlier, args, total_steps)
    if (
        finished := ranks.on_main_process(lambda: conclude_if_finished(args, folder, total_steps, publisher))
    ) is not None:
        return finished
    for sentence in news:
        logger.info("%s", sentence)
    ranks.main_process_first(partial(_fetch_files, args, source, folder))
    model = prepare_model(args, source, text, new_tokens, dtype, backend, start)
    model = backend.place(model, training_arguments)
    data.show(folder.path / SKIPPED_FILE)

    options = args.swift_options()
    if earlier and options.fast_path and options.token_budget in (None, earlier.flags.get("token_budget")):
        options = replace(options, token_budget=earlier.token_budget or options.token_budget)
    compile_over_steps = total_steps if args.torch_compile is None else 0
    with torch.autocast(backend.device.type, DTYPES[dtype], enabled=dtype != "fp32"):
        choice = _choose_path(model, options, training_arguments, backend, data, compile_over_steps)
        if args.max_length is None:
            batch_rows = training_arguments.per_device_train_batch_size * ranks.size // backend.devices
            require_room_for_row(data.longest_row, model, choice, args, backend, batch_rows)
    system, system_share = rows.train.default_system_prompt(args.system)
    record = RunRecord(
        base_model=source.identity,
        run_id=earlier.run_id if earlier else ranks.broadcast(uuid4().hex[:16]),
        parent=start.parent,
        dtype=dtype,
        template_type=text.template_type,
        template_date=date.isoformat(),
        system=system,
        system_share=system_share,
        enable_thinking=text.encoder.template.enable_thinking,
        token_budget=choice.path.limits.budget if choice.path else options.token_budget,
        devices=backend.devices,
        data_digest=data.digest,
        validation_digest=data.validation_digest,
        files_digest=rows.files_digest,
        holds_out_by_hash=earlier is None or earlier.holds_out_by_hash,
        dropped_rows=data.examples.dropped,
        new_tokens=new_tokens,
        base_sample=sample_stored_weights(source.folder) if args.sft_type == "lora" else {},
        images=text.vision.settings if text.vision else None,
        flags=args.to_dict(),
    )

    stopping = [EarlyStopping(args.early_stopping_patience)] if args.early_stopping_patience else []
    trainer = RunTrainer(
        model,
        arguments_for(whole_steps=True) if choice.takes_whole_steps else training_arguments,
        data_collator=PaddingCollator(text.pad_token_id, text.vision),
        train_dataset=data.train,
        eval_dataset=validation if len(validation) > 1 else next(iter(validation.values()), () if generating else None),
        processing_class=text.tokenizer,
        callbacks=[RunFiles(record, data), *stopping, *callbacks],
        swift_options=options,
        backend=backend,
        choice=choice,
        batch_rows=training_arguments.per_device_train_batch_size,
    )
    trainer.adopt(record, source, folder, publisher)
    trainer.generating = generating
    try:
        trainer.train_with_progress()
    except TrainingInterrupted as stop:
        # The ranks wait here for the leader's last push: a launcher ends them all once one has gone.
        raise ranks.broadcast(with_resume_command(stop, args, folder)) from None
    return ranks.on_main_process(lambda: conclude(args, folder, asdict(trainer.state), trainer.perf, publisher))


def _prepare_data(
    args: SftArguments, inputs: Inputs, date: datetime, engine: Engine
) -> tuple[SftArguments, PreparedData]:
    """A row that only this release finds bad does not stop a run that an earlier one began. It is listed."""
    prepare = partial(
        prepare_data, rows=inputs.rows, source=inputs.source, date=date, new_tokens=inputs.new_tokens, engine=engine
    )
    try:
        return args, prepare(args)
    except SkippableRowsError:
        if not ((earlier := inputs.start.continued) and has_same_inputs(earlier, args, inputs.rows)):
            raise
    args = args.replace(skip_bad_rows=True)
    return args, prepare(args)


def _fetch_files(args: SftArguments, source: ModelSource, folder: RunFolder) -> None:
    source.fetch_files(args.additional_saved_files)
    locate_additional_files(args.additional_saved_files, source.folder, folder.path)
    get_auto_model_class(source)  # which refuses a model of another kind before its download
    source.fetch_weights()


def _choose_path(
    model: Any,
    options: SwiftOptions,
    training_arguments: Any,
    backend: Backend,
    data: PreparedData,
    compile_over_steps: int,
) -> PathChoice:
    if backend.shards_weights or backend.is_lazy:
        waits = not is_ruled_out(model, options, training_arguments, backend, data.longest_row)
        return PathChoice(waits_for_engine=waits, joins_batches=training_arguments.gradient_accumulation_steps > 1)
    path = build_tuned_path(
        model,
        options,
        training_arguments,
        backend,
        sample_rows=[data.examples[row]["input_ids"] for row in range(min(len(data.examples), SAMPLE_ROWS))],
        longest_row=data.longest_row,
        vision=data.preprocessor.vision,
        compile_over_steps=compile_over_steps,
    )
    return PathChoice(path)
