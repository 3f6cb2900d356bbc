"""Turning a LLaMA-Factory job, a YAML file with `key=value` overrides, into the arguments of our commands."""

import math
import os
from collections.abc import Sequence
from itertools import takewhile
from typing import Any, TypeVar

from ftswift.arguments import llama_factory_v1
from ftswift.arguments.base import Arguments
from ftswift.arguments.command_line import is_config_file, parse_command_line
from ftswift.arguments.commands import ExportArguments, SftArguments
from ftswift.arguments.config_file import read_config_file
from ftswift.arguments.dataset_info import DatasetInfo
from ftswift.arguments.option import FALSE_WORDS, TRUE_WORDS
from ftswift.arguments.peer_defaults import LLAMA_FACTORY_CUTOFF
from ftswift.arguments.rlhf import RlhfArguments
from ftswift.arguments.spelling import respelled_errors
from ftswift.arguments.train import TrainArguments
from ftswift.utils.errors import InputError

Kind = TypeVar("Kind", bound=Arguments)

JOB_KEYS = {"stage", "finetuning_type", "export_dir", *llama_factory_v1.V1_KEYS}
TRAIN_NAMES = {
    "finetuning_type": "sft_type",
    "adapter_name_or_path": "adapters",
    "cutoff_len": "max_length",
    "default_system": "system",
    "val_size": "dataset_test_ratio",
    "buffer_size": "shuffle_buffer_size",
    "preprocessing_num_workers": "dataset_num_proc",
    "image_max_pixels": "max_pixels",
    "add_special_tokens": "new_special_tokens",
    "lora_target": "lora_target_modules",
    "additional_target": "lora_modules_to_save",
    "loraplus_lr_ratio": "lora_lr_ratio",
    "loraplus_lr_embedding": "lora_embedding_lr",
    "quantization_type": "bnb_4bit_quant_type",
    "double_quantization": "bnb_4bit_use_double_quant",
    "quantization_method": "quant_method",
    "freeze_vision_tower": "freeze_vit",
    "freeze_multi_modal_projector": "freeze_aligner",
    "freeze_language_model": "freeze_llm",
    "galore_target": "galore_target_modules",
    "galore_update_interval": "galore_update_proj_gap",
    "galore_layerwise": "galore_optim_per_parameter",
    "moe_aux_loss_coef": "router_aux_loss_coef",
    "early_stopping_steps": "early_stopping_patience",
    "interleave_probs": "interleave_prob",
}
SUPERVISED_STAGES, PREFERENCE_STAGES = ("sft", "pt"), ("dpo", "kto", "rm")
PREFERENCE_NAMES = {
    "pref_beta": "beta",
    "pref_loss": "loss_type",
    "pref_ftx": "rpo_alpha",
    "dpo_label_smoothing": "label_smoothing",
    "kto_chosen_weight": "desirable_weight",
    "kto_rejected_weight": "undesirable_weight",
    "ref_model_adapters": "ref_adapters",
}
EXPORT_NAMES = {"adapter_name_or_path": "ckpt_dir", "export_dir": "output_dir", "infer_dtype": "dtype"}
LISTS = ("dataset", "eval_dataset", "lora_target", "additional_target", "galore_target", "add_special_tokens")
# With these values they are the defaults, which also hold for a model without such parts.
FROZEN_BY_DEFAULT = {"freeze_vision_tower": True, "freeze_multi_modal_projector": True, "freeze_language_model": False}
MIX_STRATEGIES = {"interleave_under": "first_exhausted", "interleave_over": "all_exhausted"}
SWITCHES = {
    "mask_history": ("train_on", "last"),
    "train_on_prompt": ("train_on", "all"),
    "disable_shuffling": ("train_sampler_random", False),
    "use_muon": ("optim", "muon"),
    "use_dft_loss": ("enable_dft_loss", True),
    "pure_bf16": ("bf16", True),
}


def is_job(words: Sequence[str]) -> bool:
    """Tells whether a command's first word is a file of LLaMA-Factory's, and not one of our own flags."""
    return bool(words) and is_config_file(words[0]) and not JOB_KEYS.isdisjoint(read_config_file(words[0]))


def training_arguments(words: Sequence[str]) -> TrainArguments:
    """Returns the `sft` or `rlhf` run that `llamafactory-cli train` would make of these words."""
    job = _read_job(SftArguments, words)
    if (stage := str(job.pop("stage", "sft")).lower()) not in (*SUPERVISED_STAGES, *PREFERENCE_STAGES):
        raise InputError(f"The stage {stage} is not offered. Use sft, pt, dpo, kto or rm.")
    if _read_switch(job, "mask_history") and _read_switch(job, "train_on_prompt"):
        raise InputError("mask_history trains only the last answer, and train_on_prompt every token; keep one.")
    for key, (name, value) in SWITCHES.items():
        if _read_switch(job, key):
            job[name] = value
        job.pop(key, None)
    for key, default in FROZEN_BY_DEFAULT.items():
        if key in job and _read_switch(job, key) == default:
            del job[key]
    iterations = job.pop("pissa_iter", 16)
    if _read_switch(job, "pissa_init"):
        job["init_lora_weights"] = "pissa" if str(iterations) == "-1" else f"pissa_niter_{iterations}"
    job.pop("pissa_init", None)
    if "resume_from_checkpoint" in job:
        job.pop("overwrite_output_dir", None)
    elif not (_is_true(job.get("overwrite_output_dir")) or "adapter_name_or_path" in job):
        job["resume_from_checkpoint"] = "auto"
    idle = {}
    if _read_switch(job, "enable_thinking"):  # its default, which its web UI writes for every model
        del job["enable_thinking"]
        idle["enable_thinking"] = "thinking is on if the rows have reasoning"
    if _count_processes(job) == 1 and job.pop("ddp_timeout", None):
        idle["ddp_timeout"] = "there is one process; NPROC_PER_NODE starts more"
    if stage == "pt" and job.pop("template", None):
        idle["template"] = "plain text takes none"
    if job.get("defaults") != "llama-factory-v1":
        _locate_datasets(job, stage=stage)
    elif job.pop("max_new_tokens", None):
        idle["max_new_tokens"] = "training generates nothing"
    idle |= _translate_mix(job)
    if "rope_scaling" in job:
        job.setdefault("max_model_len", job.get("cutoff_len", LLAMA_FACTORY_CUTOFF))
    job = {"defaults": "llama-factory"} | job
    if stage in SUPERVISED_STAGES:
        return _translated(SftArguments, job, TRAIN_NAMES, idle)
    return _translated(RlhfArguments, _with_method(job, stage), TRAIN_NAMES | PREFERENCE_NAMES, idle)


def _with_method(job: dict[str, Any], stage: str) -> dict[str, Any]:
    """LLaMA-Factory has ORPO and SimPO as losses of its stage dpo, with other defaults than ms-swift's."""
    loss = str(job.get("pref_loss", "")).lower()
    if stage != "dpo" or loss not in ("orpo", "simpo"):
        return job | {"rlhf_type": stage}
    defaults = {"train_on": "last"} if loss == "orpo" else {"pref_beta": 0.1, "simpo_gamma": 0.5, "cpo_alpha": 0}
    return defaults | {key: value for key, value in job.items() if key != "pref_loss"} | {"rlhf_type": loss}


def export_arguments(words: Sequence[str]) -> ExportArguments:
    """Returns the merge that `llamafactory-cli export` would make of these words."""
    job = _read_job(ExportArguments, words)
    if size := job.pop("export_size", None):
        job["max_shard_size"] = f"{size}GB"
    if repo := job.pop("export_hub_model_id", None):
        job |= {"push_to_hub": True, "hub_model_id": repo}
    idle = {key: "the checkpoint supplies it" for key in ("template", "finetuning_type") if job.pop(key, None)}
    args = _translated(ExportArguments, job | {"merge_lora": True}, EXPORT_NAMES, idle)
    if "adapter_name_or_path" not in job:
        raise InputError("The job has no adapter_name_or_path to merge. A full checkpoint loads as it is.")
    return args


def _read_job(kind: type[Arguments], words: Sequence[str]) -> dict[str, Any]:
    """Joins the file, its overrides and any flags after them."""
    job: dict[str, Any] = {}
    if words and is_config_file(words[0]):
        job, words = read_config_file(words[0]), words[1:]
    overrides = list(takewhile(lambda word: "=" in word and not word.startswith("-"), words))
    for key, _, value in (word.partition("=") for word in overrides):
        job[key.lower()] = None if value in ("", "null") else value
    job |= parse_command_line(kind, words[len(overrides) :])
    job = {key: value for key, value in job.items() if value is not None}
    if job.keys() & llama_factory_v1.V1_KEYS:
        job = llama_factory_v1.flatten(job, _count_processes(job))
    for key in job.keys() & LISTS:
        listed = ",".join(map(str, job[key])) if isinstance(job[key], list) else str(job[key])
        job[key] = [name.strip() for name in listed.split(",") if name.strip()]
    if "," in str(job.get("adapter_name_or_path", "")):
        raise InputError("adapter_name_or_path names several adapters; merge them one at a time.")
    job.setdefault("use_hf", not _is_true(os.environ.get("USE_MODELSCOPE_HUB")))
    return job


def _count_processes(job: dict[str, Any]) -> int:
    """A count that is no number is refused later, with the engine's other settings."""
    own = job.get("nproc_per_node") or os.environ.get("NPROC_PER_NODE")
    counts = [own, os.environ.get("NNODES")] if own else [os.environ.get("WORLD_SIZE") or os.environ.get("NNODES")]
    return math.prod(int(count) for count in map(str, counts) if count.isdecimal() and int(count))


def _locate_datasets(job: dict[str, Any], *, stage: str) -> None:
    folder = str(job.pop("dataset_dir", "data"))
    if "dataset" not in job:
        raise InputError("The job has no dataset; name one of those in dataset_info.json.")
    info = DatasetInfo(folder, use_hf=_is_true(job["use_hf"]), stage=stage)
    job["dataset"] = info.locate(job["dataset"])
    if "eval_dataset" in job:
        job["val_dataset"] = info.locate(job.pop("eval_dataset"))
    if info.columns:
        job.setdefault("columns", info.columns)


def _translate_mix(job: dict[str, Any]) -> dict[str, str]:
    """Puts our flags for `mix_strategy` into the job, and returns what is left without effect."""
    strategy = str(job.pop("mix_strategy", "concat")).lower()
    if strategy in MIX_STRATEGIES:
        job["stopping_strategy"] = MIX_STRATEGIES[strategy]
        job.setdefault("interleave_probs", [1] * len(job["dataset"]))
    elif strategy == "interleave_once":
        job.pop("interleave_probs", None)
        return {"mix_strategy": "an epoch has each row once, whatever its data set"}
    elif strategy != "concat":
        raise InputError(
            f"mix_strategy is {strategy!r}; choose from concat, interleave_once, {', '.join(MIX_STRATEGIES)}."
        )
    return {}


def _translated(kind: type[Kind], job: dict[str, Any], names: dict[str, str], idle: dict[str, str]) -> Kind:
    spellings = {names[key]: key for key in job if key in names}
    with respelled_errors(spellings, job.values()):
        args = kind(**{names.get(key, key): value for key, value in job.items()})
    args.spellings.update(spellings)
    args.without_effect.update(idle)
    return args


def _read_switch(job: dict[str, Any], key: str) -> bool:
    if str(job.get(key, False)).strip().lower() not in (*TRUE_WORDS, *FALSE_WORDS):
        raise InputError(f"{key} is {job[key]!r}; give true or false.")
    return _is_true(job.get(key))


def _is_true(value: Any) -> bool:
    return str(value).strip().lower() in TRUE_WORDS
