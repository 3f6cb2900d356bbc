"""From checked input to a plan."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from typing import Any

import torch

from ftswift.arguments.commands import SftArguments
from ftswift.checkpoint.save.writer import CheckpointWriter
from ftswift.data.dataset_splits import DatasetSplits
from ftswift.distributed.engines import resolve_deepspeed_config
from ftswift.evaluation.evaluator import GenerationEvaluator
from ftswift.fast.path import forecast_tuned_path
from ftswift.models.loading import DTYPES, choose_dtype
from ftswift.models.lora import count_parameters
from ftswift.models.source import ModelSource
from ftswift.optim.groups import parameter_groups
from ftswift.run.dry_run.memory import estimate_memory, held_bytes
from ftswift.run.dry_run.workload import measure_work, sample_steps
from ftswift.run.model_setup import outline_model
from ftswift.run.tokenization import prepare_data
from ftswift.run.training_arguments import build_training_arguments, count_steps
from ftswift_backends.base import SINGLE_PROCESS, Backend, default_device
from ftswift_backends.choice import Engine, create_backend


def plan_run(
    args: SftArguments,
    rows: DatasetSplits,
    new_tokens: Sequence[str],
    source: ModelSource,
    evaluator: GenerationEvaluator | None,
    engine: Engine,
    processes: int,
) -> dict[str, Any]:
    """One process stands for all of them."""
    data = prepare_data(args, rows, source, datetime.now(), new_tokens, engine)
    backend = (
        create_backend(engine, SINGLE_PROCESS)
        if engine.kind == "xla"
        else Backend(default_device(use_cpu=engine.use_cpu))
    )
    devices, folder = processes * backend.devices, Path(args.output_dir or "output")
    dtype = choose_dtype(next(iter(args.requested_dtypes()), "auto"), backend)
    resolve_deepspeed_config(engine, args, dtype=dtype, devices=devices)
    arguments = build_training_arguments(
        args,
        output_dir=folder,
        dtype=dtype,
        validation_names=[] if args.skip_loss_eval else list(data.validation),
        generated=evaluator.greater_is_better if evaluator else {},
        backend=backend,
        zero=None,
        whole_steps=args.galore_optim_per_parameter,
        devices=devices,
    )
    steps = args.max_steps if args.streaming else count_steps(arguments, len(data.train), processes)
    model = outline_model(args, source, data.preprocessor, new_tokens, dtype)
    options = args.swift_options()
    # Called only for its refusals.
    parameter_groups(model, rate=1, decay=0, decayed=(), rates=options, galore=options.galore_config)
    data.show("the run's folder")

    shards = devices if engine.is_zero_3 else engine.shard_over or devices
    held = held_bytes(model, args, shards=shards, state_shards=devices if engine.zero else shards)
    autocast = torch.autocast(backend.device.type, DTYPES[dtype], enabled=dtype != "fp32")
    with autocast:
        free = backend.free_memory() - held["weights"]
        path = forecast_tuned_path(
            model, options, arguments, backend, free, data.longest_row, shards=shards, single_head_call=engine.is_zero_3
        )
    batch_rows = arguments.per_device_train_batch_size // backend.devices
    step_rows = batch_rows * arguments.gradient_accumulation_steps * devices
    sample = sample_steps(data, step_rows, steps, in_order=arguments.train_sampling_strategy == "sequential")
    work = measure_work(sample, model, path, batch_rows=batch_rows, devices=devices)
    with autocast:
        step_bytes = estimate_memory(model, path, work, backend, recomputes=args.gradient_checkpointing)
    dropped = len(data.examples) % (batch_rows * devices) if arguments.dataloader_drop_last else 0
    epoch_rows = steps * step_rows if args.streaming else len(data.examples) - dropped
    epoch_steps = math.ceil(epoch_rows / step_rows)
    epochs, further_steps = divmod(steps, epoch_steps)  # an epoch's last step may be short
    trainable, total = count_parameters(model)

    source.fetch_files(args.additional_saved_files)
    writer = CheckpointWriter(options=options, source=source).for_model(model, folder)
    size = writer.size(arguments, data.preprocessor.tokenizer).likely
    return {
        "trainable_parameters": trainable,
        "total_parameters": total,
        "steps": steps,
        "step_rows": step_rows,
        "devices": devices,
        "tokens": round(work.tokens * (epochs * epoch_rows + further_steps * step_rows) / work.rows),
        "token_budget": path.limits.budget if path else None,
        "sampled": {name: count for name, count in asdict(work).items() if name != "passes"},
        "memory_bytes": held | step_bytes,
        "checkpoint_bytes": size,
        "disk_bytes": size * _most_checkpoints(arguments, steps, epoch_steps, by_clock=bool(args.save_minutes)),
    }


def _most_checkpoints(arguments: Any, steps: int, epoch_steps: int, *, by_clock: bool) -> int:
    """Each validation may find a new best, which is saved. A new checkpoint is whole before an old one goes."""

    def due(strategy: Any, interval: float) -> range:
        if strategy == "no":
            return range(0)
        every = epoch_steps if strategy == "epoch" else math.ceil(interval if interval >= 1 else interval * steps)
        return range(every, steps, every)

    bests = due(arguments.eval_strategy, arguments.eval_steps)
    saves = steps if by_clock else len({*due(arguments.save_strategy, arguments.save_steps), *bests, steps})
    limit = arguments.save_total_limit
    return min(saves, max(limit, 1 + bool(bests)) + 1) if limit > 0 else saves
