"""Flattening a job for LLaMA-Factory's v1 engine, whose keys are nested, into those of its usual jobs."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ftswift.arguments.config_file import read_config_file
from ftswift.utils.errors import InputError

V1_KEYS = {"train_dataset", "peft_config"}
NAMES = {
    "micro_batch_size": "batch_size",
    "cp_size": "sequence_parallel_size",
    "r": "lora_rank",
    "target_modules": "lora_target",
    "modules_to_save": "additional_target",
    "config_file": "deepspeed",
}
PLUGINS = {"peft_config": ("lora",), "quant_config": ("bnb", "auto"), "dist_config": ("fsdp2", "deepspeed")}
HUBS = {"hf_hub": "hf:", "ms_hub": "ms:", "local": ""}


def flatten(job: Mapping[str, Any], processes: int) -> dict[str, Any]:
    """Returns the job with its plugins' settings at the top, and with its data sets as `--dataset` names them."""
    flat = {key: value for key, value in job.items() if key not in PLUGINS}
    chosen = {}
    for key, offered in PLUGINS.items():
        if (settings := job.get(key)) is None:
            continue
        if not isinstance(settings, Mapping) or settings.get("name") not in offered:
            raise InputError(f"This {key} is not offered; give one whose name is {' or '.join(offered)}.")
        chosen[key] = settings["name"]
        flat |= {name: value for name, value in settings.items() if name != "name" and value is not None}
    flat = {NAMES.get(key, key): value for key, value in flat.items()}
    if "train_dataset" not in flat:
        return flat
    flat["dataset"] = _datasets(str(flat.pop("train_dataset")))
    if "global_batch_size" in flat:
        flat["gradient_accumulation_steps"] = _accumulation(flat.pop("global_batch_size"), flat, processes)
    if chosen.get("dist_config") == "fsdp2" and processes > 1:
        flat["fsdp"] = True
    return {"finetuning_type": chosen.get("peft_config", "full"), "defaults": "llama-factory-v1"} | flat


def _accumulation(step_rows: Any, job: Mapping[str, Any], processes: int) -> int:
    total, batch = str(step_rows), str(job.get("batch_size", 1))
    if not (total.isdecimal() and batch.isdecimal() and int(batch)) or int(total) % (int(batch) * processes):
        raise InputError(
            f"global_batch_size is {total}; make it a multiple of micro_batch_size x {processes} process(es)."
        )
    return int(total) // (int(batch) * processes)


def _datasets(location: str) -> list[str]:
    """A YAML file lists them. A row's keys say what its `converter` would."""
    if not location.endswith((".yaml", ".yml")):
        return [location]
    names = []
    for name, entry in read_config_file(Path(location).expanduser()).items():
        if not (isinstance(entry, Mapping) and "path" in entry and entry.get("source", "hf_hub") in HUBS):
            raise InputError(f"{name} in {location} needs a path, and as its source one of {', '.join(HUBS)}.")
        if unknown := entry.keys() - {"path", "source", "split", "size", "converter"}:
            raise InputError(
                f"{min(unknown)} of {name} in {location} is not offered; remove it. See --interleave_prob."
            )
        hub = HUBS[entry.get("source", "hf_hub")]
        split = f"::{entry['split']}" if hub and entry.get("split") else ""
        names.append(f"{hub}{entry['path']}{split}" + (f"#{entry['size']}" if entry.get("size") else ""))
    return names
