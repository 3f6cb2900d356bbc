"""ms-swift's defaults for training, which `--defaults ms-swift` takes in place of ours."""

import logging
import math
import os
from typing import Any

from ftswift.arguments.train import TrainArguments
from ftswift.arguments.trainer import DEFAULT_STEP_ROWS, BatchOptions
from ftswift.utils.errors import InputError

logger = logging.getLogger(__name__)

DEFAULTS_VARIABLE = "FTSWIFT_DEFAULTS"
MS_SWIFT_SPELLINGS = {"train_type", "tuner_type", "torch_dtype", "target_modules", "split_dataset_ratio", "template"}


def with_peer_defaults(args: TrainArguments, devices: int) -> TrainArguments:
    """Returns a new run's flags with the defaults that were asked for. Its record then holds them for a resume."""
    if _whose_defaults(args) != "ms-swift":
        return args
    return args.with_defaults(_differing_defaults(args, devices))


def log_differing_defaults(args: TrainArguments, devices: int) -> None:
    """Tells the user of a command in ms-swift's spellings which of its flags would have another default there."""
    if _whose_defaults(args) or not (args.set_aside or MS_SWIFT_SPELLINGS & set(args.spellings.values())):
        return
    if differing := _differing_defaults(args, devices):
        flags = " ".join(f"--{name} {str(value).lower()}" for name, value in differing.items())
        logger.info("ms-swift would default to %s. For those, add --defaults ms-swift.", flags)


def _whose_defaults(args: TrainArguments) -> str | None:
    if args.defaults or not (setting := os.environ.get(DEFAULTS_VARIABLE, "").strip()):
        return args.defaults
    if setting.lower() not in (choices := args.find_option("defaults").choices):
        raise InputError(f"{DEFAULTS_VARIABLE} is {setting!r}; set it to {' or '.join(choices)}.")
    return setting.lower()


def _differing_defaults(args: TrainArguments, devices: int) -> dict[str, Any]:
    """Lists those of ms-swift 4.6's defaults that would change this run."""
    accumulation = math.ceil(DEFAULT_STEP_ROWS / (args.batch_size or 1) / devices)
    has_aligner_flag = args.tune_mm_mlp_adapter or args.pretrain_mm_mlp_adapter or args.mm_projector_lr is not None
    candidates = {
        "gradient_accumulation_steps": (
            accumulation,
            accumulation != args.group(BatchOptions).per_device(devices)[1] and not args.galore_optim_per_parameter,
        ),
        "num_train_epochs": (3, (args.max_steps or -1) < 0),
        "warmup_ratio": (0, args.warmup_steps is None),
        "lora_dropout": (0.05, args.sft_type == "lora"),
        # A warm start must train the same weights as the run that it starts from.
        "freeze_aligner": (True, args.sft_type == "full" and not (has_aligner_flag or args.resume_from_checkpoint)),
        "skip_bad_rows": (True, "strict" not in args.set_aside),
        "save_steps": (500, args.save_strategy == "steps"),
        "push_hub_strategy": ("every_save", args.push_to_hub),
    }
    return {name: value for name, (value, applies) in candidates.items() if applies and name not in args.given}
