"""From checked input to a plan."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from typing import Any

import torch

from ftswift.arguments.commands import SftArguments
from ftswift.checkpoint.writer import CheckpointWriter
from ftswift.data.preparation import PreparedData
from ftswift.data.selection import Selection
from ftswift.engines import held_to_flags
from ftswift.evaluation.assessment import Assessment
from ftswift.fast.path import forecast_tuned_path
from ftswift.models.loading import DTYPES, choose_dtype
from ftswift.models.source import ModelSource
from ftswift.models.tuner import count_parameters
from ftswift.plan.memory import estimate_memory, held_bytes
from ftswift.plan.work import measure_work, sample_steps
from ftswift.trainer.preparing import outline_model
from ftswift.trainer.training_arguments import build_training_arguments, count_steps
from ftswift_backends.base import ALONE, Backend, default_device
from ftswift_backends.choice import Engine, open_backend


def plan_run(
    args: SftArguments,
    rows: Selection,
    new_tokens: Sequence[str],
    source: ModelSource,
    assessment: Assessment | None,
    engine: Engine,
    processes: int,
) -> dict[str, Any]:
    """One process stands for all of them."""
    data = PreparedData.of(args, rows, source, datetime.now(), new_tokens, engine)
    backend = open_backend(engine, ALONE) if engine.kind == "xla" else Backend(default_device(use_cpu=engine.use_cpu))
    devices, folder = processes * backend.devices, Path(args.output_dir or "output")
    dtype = choose_dtype(next(iter(args._dtypes_asked()), "auto"), backend)
    held_to_flags(engine, args, dtype=dtype, devices=devices)
    arguments = build_training_arguments(
        args,
        output_dir=folder,
        dtype=dtype,
        validation_names=[] if args.skip_loss_eval else list(data.validation),
        generated=assessment.rising if assessment else {},
        backend=backend,
        zero=None,
        whole_steps=False,
        devices=devices,
    )
    steps = args.max_steps if args.streaming else count_steps(arguments, len(data.train), processes)
    model = outline_model(args, source, data.text, new_tokens, dtype)
    data.show("the run's folder")

    shards = (engine.shard_over or devices) if engine.splits_weights else 1
    held = held_bytes(model, args, shards=shards, state_shards=devices if engine.zero else shards)
    options = args._swift_options()
    with torch.autocast(backend.device.type, DTYPES[dtype], enabled=dtype != "fp32"):
        free = backend.free_memory() - held["weights"]
        path = forecast_tuned_path(model, options, arguments, backend, free, data.longest_row, shards=shards)
    batch_rows = arguments.per_device_train_batch_size // backend.devices
    step_rows = batch_rows * arguments.gradient_accumulation_steps * devices
    sample = sample_steps(data, step_rows, steps, in_order=arguments.train_sampling_strategy == "sequential")
    work = measure_work(sample, model, path, batch_rows=batch_rows, devices=devices)
    trainable, total = count_parameters(model)

    source.fetch_named(args.additional_saved_files)
    writer = CheckpointWriter(options=options, source=source).for_model(model, folder)
    size = writer.size(arguments, data.text.tokenizer).likely
    return {
        "trainable_parameters": trainable,
        "total_parameters": total,
        "steps": steps,
        "step_rows": step_rows,
        "devices": devices,
        "tokens": round(work.tokens * _rows_seen(arguments, data, steps, step_rows) / work.rows),
        "token_budget": path.limits.budget if path else None,
        "sampled": {name: count for name, count in asdict(work).items() if name != "passes"},
        "memory_bytes": held | estimate_memory(model, path, work, backend, recomputes=args.gradient_checkpointing),
        "checkpoint_bytes": size,
        "disk_bytes": size * _most_checkpoints(arguments, steps, math.ceil(len(data.examples) / step_rows)),
    }


def _rows_seen(arguments: Any, data: PreparedData, steps: int, step_rows: int) -> int:
    """An epoch's last step may be short."""
    if data.stream is not None or arguments.dataloader_drop_last:
        return steps * step_rows
    epochs, rest = divmod(steps, math.ceil(len(data.examples) / step_rows))
    return epochs * len(data.examples) + rest * step_rows


def _most_checkpoints(arguments: Any, steps: int, epoch_steps: int) -> int:
    """A new one is whole before an old one goes."""
    every = arguments.save_steps if arguments.save_steps >= 1 else math.ceil(arguments.save_steps * steps)
    saves = math.ceil(steps / {"steps": every, "epoch": epoch_steps, "no": steps}[arguments.save_strategy.value])
    return min(saves, arguments.save_total_limit + 1) if arguments.save_total_limit > 0 else saves
