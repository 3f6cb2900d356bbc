"""The flags of ms-swift and LLaMA-Factory that only tune how those work, or ask for what ftswift does anyway."""

import difflib
from collections.abc import Mapping
from fnmatch import fnmatchcase
from importlib.util import find_spec
from typing import Any

from ftswift.arguments.data import TEMPLATE_TYPES

AcceptedFlags = Mapping[str, str]
"""What happens instead, with the flags that it is said of. `name=a|b` is accepted with those values only."""

OWN_TEMPLATE = "the model's own chat template is used"
NO_FLASH_ATTENTION = "flash-attn is not installed, so PyTorch's attention runs"
BUILT_IN_SAMPLER = "the built-in sampler is used, unless --vllm_server_base_url names a server"
NO_VALIDATION = "there are no validation rows"
NO_GENERATION = "nothing is generated without --predict_with_generate"

_MODELS: AcceptedFlags = {
    "the model's config says what it is": "model_type task_type=causal_lm model_class=llm",
    "transformers chooses the experts' kernel": "experts_impl",
    "adapters are PEFT's": "tuner_backend=peft",
}
_LOADING: AcceptedFlags = {
    "--quantization_bit alone asks for bitsandbytes": "quant_method=bnb",
    OWN_TEMPLATE: "use_chat_template=true template_backend add_non_thinking_prefix=true",
}

TRAIN: AcceptedFlags = {
    **_MODELS,
    **_LOADING,
    "a step keeps its number of rows, where ms-swift's would hold many more, so there are more steps": (
        "packing=true packing_* neat_packing batching_strategy=dynamic_batching|dynamic_padding_free"
    ),
    "the tuned path trains without padding": (
        "packing=false padding_free padding_side batching_strategy=normal|padding_free"
    ),
    "the tuned path computes the loss in chunks, and only where there is a label": (
        "use_liger use_liger_kernel liger_kernel_config use_logits_to_keep enable_liger_kernel use_unsloth"
    ),
    "the tuned path fits micro-batches and recomputation to memory": (
        "auto_find_batch_size gradient_checkpointing_kwargs activation_checkpointing_kwargs vit_use_gc "
        "vit_gradient_checkpointing disable_gradient_checkpointing use_reentrant_gc use_unsloth_gc "
        "enable_activation_checkpointing"
    ),
    "tokens are always cached, by the files' content": (
        "lazy_tokenize load_from_cache_file overwrite_cache tokenized_path preprocessing_batch_size "
        "data_shared_file_system download_mode=reuse_dataset_if_exists"
    ),
    "rows are always checked": "strict=true",
    "validation scores every row, in order": "val_dataset_shuffle",
    "a run always trains, and step 1 is always logged": "do_train=true logging_first_step",
    "validation's answers go to a file": "stream",
    "the tuned path has its own kernels": "flash_attn use_v1_kernels kernel_config",
    "the engine decides how weights are loaded and stored": (
        "init_config save_ckpt_as_hf bnb_4bit_quant_storage low_cpu_mem_usage offload_folder quantization_device_map "
        "use_fast_tokenizer=true max_shard_size use_flash_ckpt"
    ),
    "downloads go to the hub client's cache, which HF_HOME or MODELSCOPE_CACHE moves": "cache_dir",
    "the parameter groups are always listed": "print_param_status",
    "it is so anyway": (
        "ignore_pad_token_for_loss=true remove_unused_columns=true acc_strategy=token lora_bias=none load_args=false "
        "load_data_args=false resize_vocab=false create_new_adapter=false upcast_layernorm=false shift_attn=false "
        "train_from_scratch=false use_llama_pro=false use_badam=false use_apollo=false use_adam_mini=false "
        "use_swanlab=false use_ray=false fp8=false do_predict=false eval_use_evalscope=false "
        "upcast_lmhead_output=false split_special_tokens=false use_mca=false use_megatron_bridge=false use_kt=false "
        "use_hyper_parallel=false enable_torch_profiler=false use_audio_in_video=false image_do_pan_and_scan=false "
        "crop_to_patches=false"
    ),
    "each --val_dataset is always scored by itself": "eval_on_each_dataset",
    "answers come from transformers": "sample_backend=hf infer_backend=huggingface use_kv_cache",
    "the loss curve, accuracy and speed are always logged": (
        "plot_loss compute_accuracy include_effective_tokens_per_second"
    ),
    "a PiSSA adapter is always saved as a plain one": "pissa_convert=true",
    "the model's own processor samples and sizes a video": "video_max_pixels video_min_pixels video_fps video_maxlen",
    "the model's own processor sets an image's least size": "image_min_pixels",
    "a run makes its own batches": "label_names=labels batching_workers",
    "no row is split over devices": "sequence_parallel_size=1 cp_mode",
    "no row is split over devices, so each takes rows of its own, and a step has that many times more": (
        "sequence_parallel_size"
    ),
}

RLHF: AcceptedFlags = {
    **TRAIN,
    "the reference's log-probabilities are computed once, and cached": (
        "precompute_ref_log_probs precompute_ref_batch_size"
    ),
    "each model's config says what it is": "ref_model_type reward_model_type teacher_model_type",
    BUILT_IN_SAMPLER: ("use_vllm vllm_* sleep_level move_model_batches enable_flattened_weight_sync"),
    "sampling uses the weights in training, which stay on their device": (
        "offload_model offload_optimizer gc_collect_after_offload ds3_gather_for_generation"
    ),
    "each step samples its own completions, from the latest weights": (
        "steps_per_generation generation_batch_size async_generate"
    ),
    "the sampler's gap is always logged, and entropy is not": "log_entropy log_rollout_offpolicy_metrics",
    "the teacher stays whole on each device": "teacher_deepspeed offload_teacher_model",
    "--log_completions writes them all to completions.jsonl": "wandb_log_unique_prompts num_completions_to_print",
    "advantages are GRPO's, and the KL is part of the loss": "advantage_estimator=grpo kl_in_reward=false",
    "the losses are those of --loss_type": "pref_bco_weight=0 pref_bco_weight=0.0",
    "the teacher writes no answers": "seq_kd=false",
    "a row's other columns always reach the rewards": "remove_unused_columns=false",
    "a reward model is a sequence classifier with one score": "task_type=seq_cls num_labels=1",
}

INFER: AcceptedFlags = {
    **_MODELS,
    **_LOADING,
    "a chat and --prompt always print an answer as it comes": "stream",
    "answers come from transformers": "infer_backend=pt|transformers",
    "each batch of answers is written when it is done": "write_batch_size",
    "a prompt is never cut, and one that the model cannot hold is refused": "max_length truncation_strategy",
    "the checkpoint supplies the run's settings": "load_args=true",
    "an adapter answers as it is": "merge_lora=false",
}

DEPLOY: AcceptedFlags = {
    **_MODELS,
    **_LOADING,
    "each request says whether it streams, and whether it wants log-probabilities": "stream logprobs top_logprobs",
    "answers come from transformers": (
        "infer_backend vllm_* sglang_* lmdeploy_* gpu_memory_utilization enforce_eager disable_custom_all_reduce "
        "cache_max_entry_count vision_batch_size"
    ),
    "a prompt is never cut, and one past --max_length is refused": "truncation_strategy",
    "the checkpoint supplies the run's settings": "load_args=true load_args_from_ckpt_dir=true sft_type tuner_type",
    "an adapter answers as it is, unmerged": "merge_lora merge_device_map",
    "only failures are logged, and never a prompt; /health shows the load": "verbose log_interval log_level",
}

EXPORT: AcceptedFlags = {
    **_MODELS,
    "merged weights are always safetensors": "save_safetensors=true safe_serialization=true export_legacy_format=false",
    "the checkpoint supplies the run's settings": "load_args=true",
    "a merge runs on the CPU": "merge_device_map device_map attn_impl export_device",
}

ROW_EXPORT: AcceptedFlags = {
    "rows are written as text, so give it to the run, which tokenizes them and caches that": (
        "model model_type template max_length truncation_strategy loss_scale use_chat_template dataset_num_proc "
        "load_from_cache_file packing torch_dtype task_type=causal_lm template_mode=train"
    ),
}


def find_acceptance(name: str, value: Any, accepted: AcceptedFlags) -> str | None:
    """Returns what happens instead of a flag that is accepted with this value, and None for any other."""
    text = str(value).strip().lower()
    for instead, entries in accepted.items():
        for pattern, _, values in (entry.partition("=") for entry in entries.split()):
            if fnmatchcase(name, pattern) and (not values or text in values.split("|")):
                return instead
    return None


def find_value_acceptance(name: str, value: Any) -> str | None:
    """Does the same for one of our own flags, with a value that only ms-swift has."""
    text = str(value).strip().lower()
    # A slip in one of our own names is an error.
    if name == "template_type" and not difflib.get_close_matches(text, TEMPLATE_TYPES, cutoff=0.8):
        return OWN_TEMPLATE
    if name == "truncation_strategy" and text == "split":
        return "plain text is always split, and a conversation never"
    if name == "attn_impl" and text.startswith("flash_att"):
        return None if find_spec("flash_attn") or find_spec("flash_attn_interface") else NO_FLASH_ATTENTION
    return None
