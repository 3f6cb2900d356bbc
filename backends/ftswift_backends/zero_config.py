"""DeepSpeed's config: our presets, and a user's JSON checked against the flags."""

import copy
import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ftswift_backends.errors import BackendError

logger = logging.getLogger(__name__)

Config = dict[str, Any]

AUTO = "auto"
PRESETS = ("zero1", "zero2", "zero3", "zero2-offload", "zero3-offload")
SCHEDULERS = {"WarmupLR": "constant_with_warmup", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
# The Trainer fills these in, and DeepSpeed has wrong defaults for them where they are absent.
FROM_FLAGS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")


def read_config(spec: str) -> Config:
    """Returns the config for a `--deepspeed` value: a preset's name, a JSON file, or inline JSON."""
    name = spec.lower().removeprefix("default-").replace("_", "-")
    if name in PRESETS and not Path(spec).is_file():
        return _preset(int(name[4]), offload=name.endswith("offload"))
    inline = spec.lstrip().startswith("{")
    if not inline and not Path(spec).expanduser().is_file():
        raise BackendError(f"--deepspeed is {spec!r}; name a JSON file, or one of {', '.join(PRESETS)}.")
    try:
        config = json.loads(spec if inline else Path(spec).expanduser().read_bytes())
    except ValueError as error:
        raise BackendError(f"--deepspeed {spec} is not valid JSON ({error}); correct it.") from error
    if reason := why_not_portable(config):
        raise BackendError(f"--deepspeed {spec}: {reason}. Change that, or use one of {', '.join(PRESETS)}.")
    return config


def zero_stage(config: Config) -> int:
    """Returns the config's ZeRO stage."""
    return _lookup(config, "zero_optimization.stage")


def why_not_portable(config: Any) -> str | None:
    """Returns what would keep the engine's state from being gathered and set per parameter, or None."""
    if zero_stage(config) not in (1, 2, 3):
        return "zero_optimization.stage is not 1, 2 or 3"
    for part in ("offload_optimizer", "offload_param"):
        if _lookup(config, f"zero_optimization.{part}.device") == "nvme":
            return f"zero_optimization.{part} goes to NVMe, where checkpoints cannot reach it"
    for key in ("tensor_parallel.autotp_size", "sequence_parallel_size", "zero_optimization.mics_shard_size"):
        if isinstance(size := _lookup(config, key), int) and size > 1:
            return f"{key} splits the model in another way than ZeRO"
    return None


def reconcile_with_flags(config: Config, flags: Mapping[str, tuple[str, Any]]) -> Config:
    """Refuses a config that contradicts the flags, and returns a copy with `auto` wherever the flags decide.

    `flags` maps DeepSpeed's dotted key to the flag that decides it and that flag's value. The copy leaves the optimizer
    and scheduler to the Trainer.
    """
    for key, (flag, expected) in flags.items():
        found = _lookup(config, key)
        normalized = SCHEDULERS.get(found, found) if key == "scheduler.type" else found
        if found not in (None, AUTO) and not _is_same(normalized, expected):
            raise BackendError(
                f"--deepspeed has {key} = {json.dumps(found)}, but {flag} gives {json.dumps(expected)}. "
                f"Make them agree, or {_suggested_fix(key)}."
            )
    config = copy.deepcopy(config)
    for block in ("optimizer", "scheduler"):
        for name, value in (_lookup(config, f"{block}.params") or {}).items():
            if f"{block}.params.{name}" not in flags and value != AUTO:
                raise BackendError(
                    f"--deepspeed has {block}.params.{name}, but the {block} is ftswift's own. Remove that block."
                )
        if config.pop(block, None):
            logger.info("DeepSpeed: the flags agree with the %s block, and ftswift's own %s runs.", block, block)
    precisions = {name: (config.get(name) or {}) | {"enabled": AUTO} for name in ("bf16", "fp16")}
    return {"zero_force_ds_cpu_optimizer": False} | config | dict.fromkeys(FROM_FLAGS, AUTO) | precisions


def _lookup(config: Any, key: str) -> Any:
    for part in key.split("."):
        config = config.get(part) if isinstance(config, dict) else None
    return config


def _is_same(found: Any, expected: Any) -> bool:
    return (
        found.lower() == expected.lower() if isinstance(found, str) and isinstance(expected, str) else found == expected
    )


def _suggested_fix(key: str) -> str:
    block = key.partition(".")[0]
    return f"remove the {block} block" if key.endswith(".type") else f'write "{AUTO}" there'


def _preset(stage: int, *, offload: bool) -> Config:
    zero: Config = {"stage": stage}
    if stage == 3:
        sizes = ("reduce_bucket_size", "stage3_prefetch_bucket_size", "stage3_param_persistence_threshold")
        zero |= dict.fromkeys(sizes, AUTO)
    else:
        # DeepSpeed allocates each bucket in full, and its default is 2 GB.
        zero |= {"reduce_bucket_size": 50_000_000, "allgather_bucket_size": 50_000_000}
    if offload:
        zero |= {part: {"device": "cpu"} for part in ("offload_optimizer", "offload_param")[: stage - 1]}
    return {"zero_optimization": zero}
