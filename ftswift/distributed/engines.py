"""Choosing the engine that a run's flags ask for, and refusing flags that it cannot serve. Imports no torch."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from ftswift.arguments.model import LoraOptions
from ftswift.arguments.train import TrainArguments
from ftswift.arguments.trainer import BatchOptions
from ftswift.utils.errors import InputError, RankError
from ftswift_backends import zero_config
from ftswift_backends.choice import COLLECTIVE_TIMEOUT, Engine, check_process_count, choose_engine
from ftswift_backends.errors import BackendError
from ftswift_backends.launcher import RankFailedError
from ftswift_backends.ranks import Ranks

ADAMW = (None, "adamw_torch", "adamw_torch_fused")


def engine_from_flags(args: TrainArguments, processes: int) -> Engine:
    """Returns the engine for these flags. `processes` counts those on all machines."""
    engine = choose_engine(
        args.backend,
        args.deepspeed,
        args.fsdp,
        args.fsdp_num,
        use_cpu=args.use_cpu or args.device_map == "cpu",
        process_group_backend=args.ddp_backend,
        timeout=args.ddp_timeout,
        collective_timeout=args.ddp_timeout if "ddp_timeout" in args.given else COLLECTIVE_TIMEOUT,
    )
    check_process_count(engine, processes)
    if args.local_rank is not None and str(args.local_rank) != os.environ.get("LOCAL_RANK"):
        raise InputError("--local_rank is for the deepspeed launcher to add; leave it out.")
    if processes == 1 and engine.deepspeed_config is None:
        args.reject_if_given(["ddp_timeout", "ddp_backend", "ddp_find_unused_parameters"], "in one process")
    elif engine.kind != "native":
        args.reject_if_given(["ddp_find_unused_parameters", *["ddp_backend"] * engine.is_xla], f"with {engine.name}")
    if processes > 1 or engine.kind != "native":
        _reject_incompatible_flags(args, engine)
    return engine


def resolve_deepspeed_config(engine: Engine, args: TrainArguments, *, dtype: str, devices: int) -> Engine:
    """Fills DeepSpeed's config in from the flags, once the device has settled the precision."""
    if engine.deepspeed_config is None:
        return engine
    rows, accumulation = args.group(BatchOptions).per_device(devices)
    learning_rate = "--learning_rate", args.peak_learning_rate()
    flags: dict[str, tuple[str, Any]] = {
        "train_micro_batch_size_per_gpu": ("--batch_size", rows),
        "gradient_accumulation_steps": ("--gradient_accumulation_steps", accumulation),
        "train_batch_size": ("--batch_size x accumulation x ranks", rows * accumulation * devices),
        "gradient_clipping": ("--max_grad_norm", args.max_grad_norm),
        **{f"{name}.enabled": (f"--dtype {dtype}", dtype == name) for name in ("bf16", "fp16")},
        "optimizer.type": ("--optim", "AdamW"),
        "optimizer.params.lr": learning_rate,
        "optimizer.params.betas": ("--adam_beta1 with --adam_beta2", [args.adam_beta1, args.adam_beta2]),
        "optimizer.params.eps": ("--adam_epsilon", args.adam_epsilon),
        "optimizer.params.weight_decay": ("--weight_decay", args.weight_decay),
        "scheduler.type": ("--lr_scheduler_type", args.lr_scheduler_type),
        "scheduler.params.warmup_min_lr": ("the warm-up", 0),
        "scheduler.params.warmup_max_lr": learning_rate,
        "scheduler.params.warmup_num_steps": ("--warmup_steps", args.warmup_steps),
        "scheduler.params.total_num_steps": ("--max_steps", args.max_steps),
    }
    return replace(engine, deepspeed_config=zero_config.reconcile_with_flags(engine.deepspeed_config, flags))


@contextmanager
def translate_backend_errors() -> Iterator[None]:
    """Raises the errors of `ftswift_backends` as ftswift's own."""
    try:
        yield
    except BackendError as error:
        raise InputError(str(error)) from None
    except RankFailedError as error:
        raise RankError(str(error)) from None


@contextmanager
def main_process_logging(ranks: Ranks) -> Iterator[None]:
    """Silences everything but errors on all ranks other than the main process."""
    with ExitStack() as stack:
        for logger in (
            () if ranks.is_main_process else map(logging.getLogger, ("ftswift", "ftswift_hub", "ftswift_backends"))
        ):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield


def _reject_incompatible_flags(args: TrainArguments, engine: Engine) -> None:
    is_ddp = engine.kind == "native"
    modifies_base_weights = args.sft_type == "lora" and args.group(LoraOptions).modifies_base_weights
    other_optimizer = args.optim not in (ADAMW[:2] if engine.is_xla else ADAMW)
    incompatible = {
        "--galore_optim_per_parameter": (args.galore_optim_per_parameter, "it updates before gradients are averaged"),
        "--use_galore": (args.use_galore and not is_ddp, "it needs each gradient whole, as under DDP"),
        "--quantization_bit": (args.quantization_bit and engine.is_xla, "bitsandbytes has no kernels there"),
        "--quantization_bit 8": (
            args.quantization_bit == 8 and engine.shards_weights,
            "bitsandbytes keeps 8-bit scales on the weight, which sharding replaces; 4 bits work",
        ),
        f"--optim {args.optim}": (other_optimizer and not is_ddp, "only AdamW's state can be gathered from there"),
        f"--init_lora_weights {args.init_lora_weights}": (
            modifies_base_weights and engine.shards_weights,
            "it rewrites the base's weights, which are sharded",
        ),
        "--new_special_tokens": (args.new_special_tokens and engine.is_zero_3, "the embeddings load in shards"),
        "--use_im_start_end": (args.use_im_start_end and engine.is_zero_3, "the embeddings load in shards"),
        "--device_map": (args.device_map not in (None, "cpu"), "each rank takes its own device"),
        "--use_cpu": (engine.use_cpu and engine.is_xla, "PJRT_DEVICE=CPU chooses the CPU there"),
        "--dtype fp16": ("fp16" in args.requested_dtypes() and engine.is_xla, "it has no loss scaling"),
        "--torch_compile": (args.torch_compile and not is_ddp, "that is set up only for one device and DDP"),
        "--eval_trajectories" if args.eval_trajectories else "--predict_with_generate": (
            engine.is_xla and (args.predict_with_generate or args.eval_trajectories),
            "each new token would compile anew; run ftswift eval on a checkpoint",
        ),
        "--token_budget": (args.token_budget and engine.is_xla, "the tuned path is off there"),
    }
    for flag, (is_asked, reason) in incompatible.items():
        if is_asked:
            raise InputError(f"{flag} cannot go with {engine.name}: {reason}. Leave one of them out.")
