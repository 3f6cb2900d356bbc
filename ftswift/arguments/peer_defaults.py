"""ms-swift's and LLaMA-Factory's defaults for training, which `--defaults` takes in place of ours."""

import logging
import math
import os
from typing import Any

from ftswift.arguments.train import TrainArguments
from ftswift.arguments.trainer import DEFAULT_STEP_ROWS, BatchOptions
from ftswift.utils.errors import InputError

logger = logging.getLogger(__name__)

DEFAULTS_VARIABLE = "FTSWIFT_DEFAULTS"
LLAMA_FACTORY_CUTOFF = 2048
MS_SWIFT_SPELLINGS = {"train_type", "tuner_type", "torch_dtype", "target_modules", "split_dataset_ratio", "template"}


def with_peer_defaults(args: TrainArguments, devices: int) -> TrainArguments:
    """Returns a new run's flags with the defaults that were asked for. Its record then holds them for a resume."""
    defaults: dict[str, Any] = {"train_sampler_random": False} if _keeps_order(args) else {}
    if (whose := _whose_defaults(args)) == "llama-factory":
        defaults |= _llama_factory_defaults(args)
    elif whose == "llama-factory-v1":
        defaults |= _llama_factory_v1_defaults(args)
    elif whose == "ms-swift":
        defaults |= _ms_swift_defaults(args, devices)
    if whose not in (None, "ftswift") and _adapts_all_linear_layers(args):
        defaults["target_parameters"] = ["none"]  # there, a mixture's stacked experts are no linear layers
    return args.with_defaults(defaults)


def log_differing_defaults(args: TrainArguments, devices: int) -> None:
    """Tells the user of a command in ms-swift's spellings which of its flags would have another default there."""
    if _whose_defaults(args) or not (args.set_aside or MS_SWIFT_SPELLINGS & set(args.spellings.values())):
        return
    if differing := _ms_swift_defaults(args, devices):
        flags = " ".join(f"--{name} {str(value).lower()}" for name, value in differing.items())
        logger.info("ms-swift would default to %s. For those, add --defaults ms-swift.", flags)


def _whose_defaults(args: TrainArguments) -> str | None:
    if args.repeat_run:
        return "ftswift"  # the record holds any peer's defaults that the original took
    if args.defaults or not (setting := os.environ.get(DEFAULTS_VARIABLE, "").strip()):
        return args.defaults
    if setting.lower() not in (choices := args.find_option("defaults").choices):
        raise InputError(f"{DEFAULTS_VARIABLE} is {setting!r}; choose from {', '.join(choices)}.")
    return setting.lower()


def _ms_swift_defaults(args: TrainArguments, devices: int) -> dict[str, Any]:
    """Lists those of ms-swift 4.6's defaults that would change this run."""
    accumulation = math.ceil(DEFAULT_STEP_ROWS / (args.batch_size or 1) / devices)
    max_pixels = os.environ.get("MAX_PIXELS", "").strip()
    candidates = {
        "gradient_accumulation_steps": (
            accumulation,
            accumulation != args.group(BatchOptions).per_device(devices)[1] and not args.galore_optim_per_parameter,
        ),
        "num_train_epochs": (3, (args.max_steps or -1) < 0),
        "warmup_ratio": (0, args.warmup_steps is None),
        "lora_dropout": (0.05, args.sft_type == "lora"),
        "freeze_aligner": (True, _may_freeze_aligner(args)),
        "skip_bad_rows": (True, "strict" not in args.set_aside),
        "save_steps": (500, args.save_strategy == "steps"),
        "train_sampler_random": (True, _keeps_order(args) and not args.streaming),
        "push_hub_strategy": ("every_save", args.push_to_hub),
        "max_pixels": (max_pixels, max_pixels.isdecimal() and int(max_pixels) > 0),
    }
    return {name: value for name, (value, applies) in candidates.items() if applies and name not in args.given}


def _llama_factory_defaults(args: TrainArguments) -> dict[str, Any]:
    """Lists LLaMA-Factory 0.9's defaults, most of which are those of transformers."""
    defaults = {
        **{"batch_size": 8, "gradient_accumulation_steps": 1, "num_train_epochs": 3, "learning_rate": 5e-5},
        **{"lr_scheduler_type": "linear", "warmup_ratio": 0, "weight_decay": 0, "adam_beta2": 0.999},
        **{"max_length": LLAMA_FACTORY_CUTOFF, "truncation_strategy": "right"},
        **{"skip_bad_rows": True, "shuffle_buffer_size": 16384},
        **{"galore_rank": 16, "galore_update_proj_gap": 200, "galore_scale": 2.0},
        **{"save_steps": 500, "save_total_limit": 0},
    }
    if not args.resume_only_model:
        defaults["lora_alpha"] = 2 * args.lora_rank
    return defaults | ({"freeze_aligner": True} if _may_freeze_aligner(args) else {})


def _llama_factory_v1_defaults(args: TrainArguments) -> dict[str, Any]:
    """Lists those of its v1 engine, which has PyTorch's AdamW at a constant rate, and freezes no vision tower."""
    defaults = _llama_factory_defaults(args) | {"batch_size": 1, "learning_rate": 1e-4, "lr_scheduler_type": "constant"}
    defaults |= {"weight_decay": 0.01, "lora_dropout": 0.05, "logging_steps": 1}
    if args.resume_only_model:
        return defaults
    return defaults | {
        "lora_alpha": 16,
        "freeze_vit": False,
        "freeze_aligner": False if args.sft_type == "full" else None,
    }


def _adapts_all_linear_layers(args: TrainArguments) -> bool:
    """Not in a warm start, whose adapter has its targets."""
    is_new_adapter = args.sft_type == "lora" and not (args.resume_only_model or args.tune_mm_mlp_adapter)
    return is_new_adapter and any(name.lower() in ("all", "all-linear") for name in args.lora_target_modules)


def _keeps_order(args: TrainArguments) -> bool:
    """Under `--dataset_shuffle false`, unless another flag orders the rows."""
    return not (
        args.dataset_shuffle or args.group_by_length or args.train_sampling_strategy or args.group_by_modality_length
    )


def _may_freeze_aligner(args: TrainArguments) -> bool:
    """Not where a flag trains it, or in a warm start, which trains the same weights as the run before it."""
    return args.sft_type == "full" and not (args.has_projector_flag() or args.resume_only_model)
