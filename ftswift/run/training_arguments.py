"""Translating a run's flags into transformers' `TrainingArguments`."""

import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import Seq2SeqTrainingArguments, Trainer, get_scheduler
from transformers.integrations import get_available_reporting_integrations

from ftswift.arguments.task import MULTI_LABEL, SINGLE_LABEL, Task
from ftswift.arguments.train import TrainArguments
from ftswift.arguments.trainer import BatchOptions
from ftswift.models.loading import check_device_map_for_training
from ftswift.models.quantization import import_bitsandbytes
from ftswift.objectives.base import Objective
from ftswift.optim.factory import check_galore_optimizer
from ftswift.utils import compat
from ftswift.utils.errors import InputError, one_line, require_extra
from ftswift_backends.base import Backend

DEFAULT_SAVE_STEPS = {"lora": 50, "full": 200}


def build_training_arguments(
    args: TrainArguments,
    *,
    output_dir: Path,
    dtype: str,
    validation_names: Sequence[str],
    generation_metrics: Mapping[str, bool],
    objective: Objective | None,
    backend: Backend,
    devices: int,
    deepspeed_config: dict[str, Any] | None,
    whole_steps: bool,
) -> Any:
    """Builds and checks the arguments. With `whole_steps`, each step is one batch, for the tuned path to split."""
    check_device_map_for_training(args.device_map)
    batches = args.group(BatchOptions)
    rows, accumulation = batches.per_device(devices)
    if whole_steps:
        rows, accumulation = rows * accumulation, 1
    devices_here = backend.devices // backend.ranks.size
    save_steps = args.save_steps or DEFAULT_SAVE_STEPS[args.sft_type]
    flags = args.to_dict()
    fields = backend.training_fields()
    fields |= {o.name: flags[o.name] for o in args.all_options().values() if o.upstream and flags[o.name] is not None}
    fields |= {
        "output_dir": str(output_dir),
        "per_device_train_batch_size": rows * devices_here,
        "gradient_accumulation_steps": accumulation,
        "per_device_eval_batch_size": (batches.eval_batch_size or rows) * devices_here,
        "train_sampling_strategy": batches.sampling,
        "learning_rate": args.peak_learning_rate(),
        "warmup_steps": args.warmup_ratio if args.warmup_steps is None else args.warmup_steps,
        "save_steps": save_steps,
        "report_to": _trackers(args.report_to),
        "logging_nan_inf_filter": False,
        "remove_unused_columns": False,  # the collator turns `images` into the model's inputs
        "use_cpu": backend.device.type == "cpu",
        "bf16": dtype == "bf16",
        "fp16": dtype == "fp16",
        "deepspeed": deepspeed_config,
        compat.gradient_checkpointing_field(): bool(args.gradient_checkpointing),
        **_evaluation_fields(args, validation_names, generation_metrics, objective, save_steps),
    }
    # Each rank takes its own share of a stream. accelerate would also cut a batch's images to its number of rows.
    fields["accelerator_config"] = {"dispatch_batches": False}
    if args.galore_optim_per_parameter:
        fields["max_grad_norm"] = 0.0
        if dtype == "fp16":
            raise InputError("--galore_optim_per_parameter cannot unscale fp16 gradients; use --dtype bf16 or fp32.")
    if args.optim == "muon":  # transformers has no name for it, and is given the class
        fields["optim"] = "adamw_torch"
    if "bit" in (args.optim or "") and "torch" not in args.optim:
        require_extra("bitsandbytes", "quant", f"--optim {args.optim}")
        import_bitsandbytes()
    if (launched := os.environ.get("ACCELERATE_MIXED_PRECISION", "no").lower()) not in ("no", dtype):
        raise InputError(f"accelerate is configured for {launched}, and --dtype is {dtype}. Make them agree.")
    if dtype == "fp16" and backend.device.type == "cpu":
        raise InputError("--dtype fp16 cannot train on a CPU; use fp32 or bf16.")
    if args.attn_impl == "flex_attention" and backend.device.type == "cpu":
        raise InputError("--attn_impl flex_attention cannot train on a CPU; use sdpa or eager.")
    try:
        training_args = Seq2SeqTrainingArguments(**fields)
        _try_optimizer_and_schedule(training_args)
    except (ValueError, ImportError) as error:
        raise InputError(f"transformers refuses these flags: {one_line(error)}.") from error
    except TypeError as error:
        raise InputError(
            f"transformers refuses these flags: a setting is unknown, missing or of the wrong type ({one_line(error)})."
        ) from error
    if args.use_galore:
        check_galore_optimizer(training_args)
    backend.configure(training_args)
    return training_args


def count_steps(training_args: Any, rows: int, processes: int) -> int:
    """Counts the optimizer steps of a run over `rows` rows, as the Trainer will."""
    full_batches, rest = divmod(rows, training_args.per_device_train_batch_size * processes)
    batches = full_batches + bool(rest and not training_args.dataloader_drop_last)
    if not batches:
        raise InputError(f"--dataloader_drop_last leaves none of the {rows} rows; lower --batch_size.")
    if training_args.max_steps > 0:
        return training_args.max_steps
    steps_in_epoch = math.ceil(batches / training_args.gradient_accumulation_steps)
    return math.ceil(training_args.num_train_epochs * steps_in_epoch)


def _try_optimizer_and_schedule(training_args: Any) -> None:
    """Makes a missing package or setting fail now, and not after the model has loaded."""
    Trainer.get_optimizer_cls_and_kwargs(training_args)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=training_args.learning_rate)
    get_scheduler(training_args.lr_scheduler_type, optimizer, 1, 10**9, training_args.lr_scheduler_kwargs)


def _evaluation_fields(
    args: TrainArguments,
    names: Sequence[str],
    generation_metrics: Mapping[str, bool],
    objective: Objective | None,
    save_steps: float,
) -> dict[str, Any]:
    """`names` are the validation sets that get a loss. `generation_metrics` maps a metric to `greater_is_better`."""
    scopes = ["", *(f"{name}_" for name in names if len(names) > 1)] if names else []
    has_accuracy = (head := Task.of(args.to_dict()).head) is None or head.problem_type in (SINGLE_LABEL, MULTI_LABEL)
    own = objective.greater_is_better if objective else {}
    directions = {scope + name: it for scope in scopes[len(names) > 1 :] for name, it in own.items()}
    directions |= generation_metrics
    kinds = ["loss", *["acc"] * has_accuracy] if objective is None or objective.has_validation_loss else []
    metrics = [*(scope + kind for scope in scopes for kind in kinds), *directions]
    if not metrics or args.eval_strategy == "no":
        return {}
    metric = (args.metric_for_best_model or metrics[0]).removeprefix("eval_")
    if metric not in metrics:
        raise InputError(f"--metric_for_best_model is {metric!r}; choose from {', '.join(metrics)}.")
    with_saves = "epoch" if args.save_strategy == "epoch" and not args.eval_steps else "steps"
    return {
        "eval_strategy": args.eval_strategy or with_saves,
        "eval_steps": args.eval_steps or save_steps,
        "metric_for_best_model": metric,
        **(
            {"greater_is_better": directions[metric]} if metric in directions and args.greater_is_better is None else {}
        ),
    }


def _trackers(asked: Sequence[str]) -> list[str]:
    available = get_available_reporting_integrations()
    if tuple(asked) == ("all",):
        return available
    for name in asked:
        if name not in (*available, "none"):
            raise InputError(
                f"--report_to {name}: no such tracker is installed. Install it, or choose from "
                f"{', '.join([*available, 'none'])}."
            )
    return [name for name in asked if name != "none"]
