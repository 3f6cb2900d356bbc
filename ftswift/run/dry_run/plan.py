"""Working out a run's steps, tokens, memory and disk from its checked input."""

import math
from dataclasses import asdict, replace
from datetime import datetime
from pathlib import Path
from typing import Any

import torch

from ftswift.checkpoint.save.writer import CheckpointWriter
from ftswift.data.repeated_prompts import LongestCompletions
from ftswift.distributed.engines import resolve_deepspeed_config
from ftswift.fast.path import forecast_tuned_path
from ftswift.models.loading import DTYPES, build_meta_model, choose_dtype
from ftswift.models.lora import count_parameters
from ftswift.optim.groups import parameter_groups
from ftswift.run.dry_run.memory import estimate_sampler_cache, estimate_static_memory, estimate_step_memory
from ftswift.run.dry_run.workload import measure_workload, sample_steps
from ftswift.run.inputs import RunInputs
from ftswift.run.model_setup import prepare_meta_model
from ftswift.run.objective_setup import build_objective
from ftswift.run.online_setup import other_models
from ftswift.run.tokenization import as_dataset, is_online, prepare_data, with_mixing, with_sampling
from ftswift.run.training_arguments import build_training_arguments, count_steps
from ftswift_backends.base import SINGLE_PROCESS, Backend, default_device
from ftswift_backends.choice import create_backend


def plan_run(inputs: RunInputs, processes: int) -> dict[str, Any]:
    """Prepares the run as training would, on a model without weights. This one process stands for all of them."""
    args, engine, source, evaluator = inputs.args, inputs.engine, inputs.source, inputs.evaluator
    data = prepare_data(args, inputs.rows, source, datetime.now(), inputs.new_tokens, engine)
    items = with_mixing(as_dataset(data.examples, data, args), args)  # of a stream, only its first
    if is_online(args):
        items = LongestCompletions(with_sampling(items, args, processes), data.completion_length)
    objective = build_objective(inputs, data)
    backend = (
        create_backend(engine, SINGLE_PROCESS)
        if engine.kind == "xla"
        else Backend(default_device(use_cpu=engine.use_cpu))
    )
    devices, folder = processes * backend.devices, Path(args.output_dir or "output")
    dtype = choose_dtype(next(iter(args.requested_dtypes()), "auto"), backend)
    resolve_deepspeed_config(engine, args, dtype=dtype, devices=devices)
    training_args = build_training_arguments(
        args,
        output_dir=folder,
        dtype=dtype,
        validation_names=[] if args.skip_loss_eval else list(data.validation),
        generation_metrics=evaluator.greater_is_better if evaluator else {},
        objective=objective,
        backend=backend,
        deepspeed_config=None,
        whole_steps=args.galore_optim_per_parameter,
        devices=devices,
    )
    steps = args.max_steps if args.streaming else count_steps(training_args, len(items), processes)
    model = prepare_meta_model(inputs, data.preprocessor, dtype)
    options = replace(args.swift_options(), objective=objective)
    # Called only for its refusals.
    parameter_groups(model, lr=1, weight_decay=0, decay_names=(), lr_options=options, galore=options.galore_config)
    data.show("the run's folder")

    shards = devices if engine.is_zero_3 else engine.shard_group_size or devices
    sharding = engine.state_sharding(devices)
    static_bytes = estimate_static_memory(
        model, args, shards=shards, state_bytes_per_parameter=sharding.bytes_per_parameter(backend.device.type)
    )
    if is_online(args) and (others := other_models(inputs)):
        static_bytes["other models"] = sum(build_meta_model(each, dtype).get_memory_footprint() for each in others)
    autocast = torch.autocast(backend.device.type, DTYPES[dtype], enabled=dtype != "fp32")
    with autocast:
        free = backend.free_memory() - static_bytes["weights"] - static_bytes.get("other models", 0)
        path = forecast_tuned_path(
            model,
            options,
            training_args,
            backend,
            free,
            data.longest_row,
            sharding=sharding,
            single_head_call=engine.is_zero_3,
        )
    batch_size = training_args.per_device_train_batch_size // backend.devices
    step_rows = batch_size * training_args.gradient_accumulation_steps * devices
    sample = sample_steps(
        items,
        data.preprocessor.vision,
        step_rows,
        steps,
        in_order=is_online(args) or training_args.train_sampling_strategy == "sequential",
    )
    workload = measure_workload(sample, model, path, batch_size=batch_size, devices=devices)
    with autocast:
        step_bytes = estimate_step_memory(model, path, workload, backend, recomputes=args.gradient_checkpointing)
    if is_online(args) and not args.vllm_server_base_url and (args.rlhf_type == "grpo" or args.lmbda):
        tokens = min(args.sampling_batch_size, step_rows // devices) * data.longest_row
        # It is freed before the passes that train.
        if (cache := estimate_sampler_cache(model, tokens, DTYPES[dtype].itemsize)) > step_bytes["activations"]:
            step_bytes = {"sampler's cache": cache, "libraries": step_bytes["libraries"]}
    dropped = len(items) % (batch_size * devices) if training_args.dataloader_drop_last else 0
    epoch_rows = steps * step_rows if args.streaming else len(items) - dropped
    epoch_steps = math.ceil(epoch_rows / step_rows)
    epochs, further_steps = divmod(steps, epoch_steps)  # an epoch's last step may be short
    trainable, total = count_parameters(model)

    source.fetch_files(args.additional_saved_files)
    writer = CheckpointWriter(options=options, source=source).for_model(model, folder)
    size = writer.size(training_args, data.preprocessor.tokenizer).likely
    return {
        "trainable_parameters": trainable,
        "total_parameters": total,
        "steps": steps,
        "step_rows": step_rows,
        "devices": devices,
        "tokens": round(workload.tokens * (epochs * epoch_rows + further_steps * step_rows) / workload.rows),
        "token_budget": path.limits.budget if path else None,
        "sampled": {name: count for name, count in asdict(workload).items() if name != "passes"},
        "memory_bytes": static_bytes | step_bytes,
        "checkpoint_bytes": size,
        "disk_bytes": size
        * _max_checkpoints_on_disk(training_args, steps, epoch_steps, by_clock=bool(args.save_minutes)),
    }


def _max_checkpoints_on_disk(training_args: Any, steps: int, epoch_steps: int, *, by_clock: bool) -> int:
    """Each validation may find a new best, which is saved. A new checkpoint is written before an old one is deleted."""

    def due(strategy: Any, interval: float) -> range:
        if strategy == "no":
            return range(0)
        every = epoch_steps if strategy == "epoch" else math.ceil(interval if interval >= 1 else interval * steps)
        return range(every, steps, every)

    bests = due(training_args.eval_strategy, training_args.eval_steps)
    saves = steps if by_clock else len({*due(training_args.save_strategy, training_args.save_steps), *bests, steps})
    limit = training_args.save_total_limit
    return min(saves, max(limit, 1 + bool(bests)) + 1) if limit > 0 else saves
