"""Brings an older `sft_args.json` up to date as it is read, so that no other code knows of old versions."""

import re
from typing import Any

ADDED_FLAGS: dict[str, Any] = {
    **dict.fromkeys(
        (
            *("quantization_bit", "encoding", "dataset_num_proc", "enable_thinking", "split_turns", "max_pixels"),
            *("pretrain_mm_mlp_adapter", "lora_lr_ratio", "lora_embedding_lr", "mm_projector_lr", "vit_lr"),
            *("learning_rate_new_params", "max_new_tokens", "save_eos_token", "hub_private_repo", "hub_revision"),
            *("push_hub_strategy", "nproc_per_node", "backend", "fsdp_num", "deepspeed", "ddp_backend"),
            *("ddp_find_unused_parameters", "local_rank", "async_save", "router_aux_loss_coef", "freeze_aligner"),
            *("target_regex", "freeze_parameters_regex", "trainable_parameters_regex", "adapters", "defaults"),
            *("max_samples", "rope_scaling", "max_model_len", "add_version", "num_labels", "problem_type"),
        ),
        None,
    ),
    **dict.fromkeys(
        (
            *("skip_bad_rows", "streaming", "allow_val_overlap", "use_dora", "use_rslora", "tune_mm_mlp_adapter"),
            *("use_im_start_end", "group_by_modality_length", "use_galore", "galore_with_embedding"),
            *("galore_optim_per_parameter", "predict_with_generate", "skip_loss_eval", "only_vis_eval", "push_to_hub"),
            *("dry_run", "fsdp", "freeze_llm"),
            *("enable_channel_loss", "ignore_empty_think", "create_checkpoint_symlink", "enable_dft_loss"),
        ),
        False,
    ),
    **{
        name: []
        for name in (
            *("columns", "new_special_tokens", "lora_modules_to_save", "freeze_parameters"),
            *("additional_trainable_parameters", "module_lr", "eval_trajectories", "hub_model_id", "target_parameters"),
            *("model_name", "model_author", "interleave_prob"),
        )
    },
    **{"repeat_run": None, "hub_tag": None, "overwrite_hub_tag": False},
    "check_model": True,
    "dataset_shuffle": True,
    **{"temperature": 0.0, "top_k": 50, "top_p": 1.0, "repetition_penalty": 1.0, "num_beams": 1},
    **{"do_sample": None, "stop_words": []},
    "stopping_strategy": "first_exhausted",
    "task_type": "causal_lm",
    "checkpoint_format": "auto",
    "bnb_4bit_quant_type": "nf4",
    "bnb_4bit_comp_dtype": "auto",
    "bnb_4bit_use_double_quant": True,
    "shuffle_buffer_size": 1000,
    "train_on": "assistant",
    "init_lora_weights": "true",
    "freeze_vit": True,
    "galore_rank": 128,
    "galore_target_modules": ["all-linear"],
    "galore_update_proj_gap": 50,
    "galore_scale": 1.0,
    "galore_proj_type": "std",
    "eval_metrics": ["exact_match"],
    "action_dim": 7,
    "action_terminator": "[ea]",
    "hist_len": 0,
    "push_timeout": 300.0,
    "ddp_timeout": 86400,
}
"""Each training flag that is newer than the first records, with the value that describes a run from before it.

A new flag gets an entry here. An entry never changes, even when the flag's default does.
"""


def migrate_record(resolved: dict[str, Any], flags: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns a stored record's `ftswift` section and its flags, as this release would have written them."""
    if "run_id" not in resolved:
        resolved, flags = _from_before_run_ids(resolved, flags)
    if not flags:  # a merged model's record has none
        return resolved, flags
    if "freeze_aligner" not in flags and "images" in resolved and flags.get("sft_type") == "full":
        flags = flags | {"freeze_aligner": False}  # it trained then even on text alone
    return resolved, flags | {name: value for name, value in ADDED_FLAGS.items() if name not in flags}


def _from_before_run_ids(resolved: dict[str, Any], flags: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    resolved = resolved | {
        "run_id": re.sub(r"\D", "", resolved["template_date"]),
        "parent": flags.get("resume_from_checkpoint") if flags.get("resume_only_model") else None,
        "holds_out_by_hash": False,
    }
    if not flags:
        return resolved, flags
    truncation = flags.get("truncation_strategy")
    return resolved, flags | {
        "allow_val_overlap": bool(flags.get("val_dataset")),  # such a run scored every row of its validation files
        # False and "delete" were the defaults then, and not the user's choice.
        "split_turns": flags.get("split_turns") or None,
        "truncation_strategy": None if truncation == "delete" else truncation,
    }
