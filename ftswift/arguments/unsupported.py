"""The flags of other tools that a command does not take, each with the reason or the alternative."""

from collections.abc import Mapping
from fnmatch import fnmatchcase

UnsupportedFlags = Mapping[str, str]
"""Each reason, with the names that it explains. A name may end in a wildcard."""

_MODELS: UnsupportedFlags = {
    "name the model with --model, as a folder or a hub id": "model_cache_dir local_repo_path",
    "name the adapter's own folder, as in hf:owner/name/folder": "adapter_folder",
    "the hubs are Hugging Face and ModelScope": "om_hub_token",
    "a model loads as its config.json says; edit a copy of its folder": (
        "model_kwargs init_strategy enable_npu_model_patch"
    ),
    "there are no embedding models or rerankers; SwiftMixin trains them": "mrl_dims",
    "there is no registry of models, data sets or plugins; use the Python API": (
        "custom_register_path custom_dataset_info external_plugins"
    ),
    "adapters are always PEFT's": "tuner_backend use_swift_lora to_peft_format",
    "an unknown flag is always an error": "ignore_args_error",
    "there is no support for Ray": "use_ray ray_* device_groups",
    "there is no Megatron, and no tensor, pipeline or sequence parallelism": (
        "train_backend tp pp sequence_parallel sequence_parallel_size deepspeed_autotp_size to_megatron to_mcore "
        "megatron_output_dir hf_output_dir mcore_* thread_count test_convert_* save_missing_weights"
    ),
}

_LOADING: UnsupportedFlags = {
    "use --attn_impl flash_attention_2": "use_flash_attn",
    "--device_map takes auto, a device or a JSON map": (
        "device_map_config device_map_config_path device_max_memory max_memory gpu_memory_fraction"
    ),
    "--quantization_bit alone asks for bitsandbytes, which is the only method": (
        "quant_method hqq_* bnb_4bit_quant_storage"
    ),
    "prompts come from the model's chat template; see --template_type and --enable_thinking": (
        "tools_prompt agent_template use_chat_template response_prefix add_non_thinking_prefix "
        "disable_ignore_empty_think"
    ),
    "write FILE#500 to sample 500 rows of a file": "train_dataset_sample val_dataset_sample show_dataset_sample",
}

_SERVING: UnsupportedFlags = {
    "a classifier's head is found in its checkpoint": "task_type num_labels problem_type",
    "answers come from transformers alone; give the merged model to vLLM, LMDeploy or llama.cpp": (
        "infer_backend vllm_* gpu_memory_utilization tensor_parallel_size max_num_seqs disable_custom_all_reduce "
        "enforce_eager limit_mm_per_prompt lora_modules max_logprobs cache_max_entry_count quant_policy "
        "vision_batch_size"
    ),
}

TRAIN: UnsupportedFlags = {
    **_MODELS,
    **_LOADING,
    "give true or false": "packing",
    "the engines are PyTorch's, DeepSpeed and XLA; there is no Megatron Bridge, HyperParallel or KTransformers": (
        "use_mca use_megatron_bridge use_hyper_parallel hyper_parallel_* use_kt kt_* *_parallel_size recompute_* "
        "account_for_* *_fusion moe_grouped_gemm moe_token_dispatcher_type calculate_per_token_loss overlap_* "
        "use_distributed_optimizer use_packed_sequences mixed_precision megatron_* export_hf_on_finish extra_config"
    ),
    "set MASTER_ADDR and MASTER_PORT": "master_addr master_port",
    "from Python, give sft_main a callback that steps torch.profiler": (
        "enable_torch_profiler profiler_* profile_modules"
    ),
    "a model is trained from its own weights; see --dtype for their precision": (
        "train_from_scratch upcast_layernorm upcast_lmhead_output"
    ),
    "attention is the model's own; see --rope_scaling": "shift_attn",
    "text goes through the model's own tokenizer, as it is saved": "use_fast_tokenizer split_special_tokens",
    "padding is never trained or scored": "ignore_pad_token_for_loss",
    "a PiSSA adapter is always saved as a plain one": "pissa_convert",
    "tool calls are written as the model's chat template writes them": "tool_format",
    "the model's own processor tiles an image; see --max_pixels": "image_do_pan_and_scan crop_to_patches",
    "audio is not read": "use_audio_in_video audio_sampling_rate",
    "use --num_beams": "eval_num_beams",
    "validation's answers come from transformers": "infer_backend",
    "the tuned path already fits micro-batches to memory; see --token_budget": "test_oom_error",
    "the tuners are LoRA, with its variants, and full training": (
        "adalora_* adapter_act adapter_length boft_* fourier_* ia3_* lisa_* llamapro_* lora_ga_* reft_* vera_* "
        "oft_* module_dropout freeze_trainable_* freeze_extra_modules use_llama_pro mixture_of_depths"
    ),
    "an adapter is fp32, and trains no biases": "lora_dtype lora_bias lora_bias_trainable",
    "GaLore's projectors are not quantized; --optim adamw_8bit shrinks its state": (
        "galore_quantization galore_proj_quant galore_proj_bits galore_proj_group_size galore_cos_threshold "
        "galore_gamma_proj galore_queue_size"
    ),
    "use --optim, --use_galore or the per-module learning rates": (
        "optim_target_modules use_apollo apollo_* use_badam badam_* use_muon use_adam_mini optim_config"
    ),
    "use --lr_scheduler_type cosine_with_min_lr, with min_lr in --lr_scheduler_kwargs": "min_lr",
    "use --lr_scheduler_type": "lr_scheduler_config",
    "use --neftune_noise_alpha": "neftune_alpha neftune_backend",
    "use --num_train_epochs": "max_epochs",
    'see --loss_scale, and "weight" in a turn': ("use_loss_scale loss_scale_config_path is_binary_loss_scale"),
    "rows are split by turn where that is needed to train every turn's reasoning": "preserve_thinking",
    "training is in bf16, fp16 or fp32; see --dtype": "fp8 fp8_*",
    "use --max_pixels": "rescale_image",
    "boxes in a row's text are trained as they are written": "norm_bbox",
    "rows are always checked; --skip_bad_rows goes on without the bad ones": "check_dataset_strategy strict",
    "tokens are always cached, by the files' content; --streaming tokenizes as it trains": ("download_mode"),
    "list the files after --dataset, and give their shares with --interleave_prob": "train_dataset_mix_*",
    "rows are trained as they are written, and FILE#500 samples a file": "self_cognition_sample decision_*",
    "--train_sampler_random shuffles the training rows": "sortish_sampler",
    "give a stream its validation rows with --val_dataset": "streaming_val_size",
    "extra columns are always dropped; --columns renames or drops others": (
        "remove_unused_columns disable_auto_column_mapping"
    ),
    "sft makes its own batches": (
        "label_names length_column_name dataloader_in_order dataloader_multiprocessing_context"
    ),
    "sft always trains, and validates if it has rows for that": "do_train do_eval do_predict",
    "validation generates text, by --max_new_tokens and the decoding flags of ftswift infer": (
        "logprobs top_logprobs structured_outputs_regex generation_config generation_max_length "
        "generation_num_beams ds3_gather_for_generation length_penalty skip_special_tokens"
    ),
    "use --predict_with_generate with --eval_metrics; there is no EvalScope": (
        "eval_metric eval_use_evalscope eval_dataset eval_dataset_args eval_limit eval_generation_config "
        "extra_eval_args"
    ),
    "validation runs in the training precision, and keeps no logits": (
        "bf16_full_eval fp16_full_eval prediction_loss_only eval_accumulation_steps eval_do_concat_batches "
        "eval_use_gather_object batch_eval_metrics include_for_metrics"
    ),
    "accuracy is always logged, over label tokens": "acc_steps acc_strategy",
    "the speed is logged from step 1 on": "metric_warmup_step",
    "a loss that is not finite always stops the run": "logging_nan_inf_filter",
    "TensorBoard's files go to runs/ in --output_dir": "logging_dir",
    "name the tracker with --report_to, and set it up through its own variables": "use_swanlab swanlab_* trackio_*",
    "--new_special_tokens adds tokens, and grows the embedding for them": (
        "resize_vocab add_tokens init_special_tokens new_special_tokens_config"
    ),
    "merge the adapter with ftswift export, and train on that model": "create_new_adapter",
    "an image's path starts at its data file's folder": "media_dir",
    "use --hub_token, or HF_TOKEN and MODELSCOPE_API_TOKEN": "hf_hub_token ms_hub_token",
    "from Python, sft_main takes callbacks=": "callbacks",
    "a resumed run takes its flags from the command line or --config": "load_args load_data_args",
    "the first machine writes each checkpoint, and hands it to the others on resuming": "save_on_each_node",
    "SIGTERM always saves a checkpoint": "enable_jit_checkpoint",
    "early stopping's count is always restored": "restore_callback_states_from_checkpoint",
    "a push is never skipped, only superseded by a newer one": "hub_always_push",
    "--fsdp shards each layer; --fsdp_num sets over how many devices": (
        "fsdp_config fsdp_transformer_* model_layer_cls_name"
    ),
    "put it in a JSON file for --deepspeed": "zero_hpz_partition_size",
    "the loss is always the mean over the label tokens of all devices": "average_tokens_across_devices",
    "--backend, --fsdp and --deepspeed set the engine up": (
        "accelerator_config parallelism_config ddp_broadcast_buffers ddp_bucket_cap_mb ddp_static_graph"
    ),
}

SFT: UnsupportedFlags = {
    **TRAIN,
    "the loss is cross-entropy, or DFT's with --enable_dft_loss; for another, give SwiftMixin an objective": (
        "loss_name loss_type use_*ft_loss asft_alpha eaft_alpha"
    ),
}

RLHF: UnsupportedFlags = {
    **TRAIN,
    "--rlhf_type rm trains a reward model, and ftswift sft other classifiers": "task_type num_labels problem_type",
    "DPO's divergence is the reverse KL": "f_divergence_type f_alpha_divergence_coef use_weighting",
    "there is no PPO; see --rlhf_type grpo": "ppo_*",
    "list bco_pair in --loss_type, with its weight in --loss_weights": "pref_bco_weight",
    "the reference is quantized as the model is, and a reward model as it was trained": (
        "ref_model_quantization_bit reward_model_quantization_bit"
    ),
    "use --rlhf_type cpo, which is DPO without a reference": "reference_free",
    "the reference stays as it is through a run": "sync_ref_model ref_model_mixup_alpha ref_model_sync_steps",
    "the loss is the one that --rlhf_type and --loss_type name": "loss_name enable_dft_loss",
    "a rollout is one turn, with no environment": (
        "multi_turn_* max_turns use_gym_env gym_env context_manager completion_length_limit_scope"
    ),
    "the loss is GRPO's, as --loss_type, --scale_rewards and --importance_sampling_level vary it": (
        "advantage_estimator kl_in_reward delta tau_pos tau_neg top_entropy_quantile chord_* use_bias_correction_kl "
        "rollout_importance_sampling_* off_policy_sequence_mask_delta"
    ),
    "--reward_model takes a classifier with one score; wrap any other in a function of --reward_funcs": (
        "reward_model_plugin reward_template reward_model_revision"
    ),
    "name the adapter or its run with --reward_model": "reward_adapters reward_model_adapters",
    "the teacher runs in the training process, with its whole distribution": "teacher_model_server gkd_logits_topk",
    "let ftswift infer write the teacher's answers, and train on that file": "seq_kd",
}

INFER: UnsupportedFlags = {
    **_MODELS,
    **_LOADING,
    **_SERVING,
    "an answer is text, chosen freely": "logprobs top_logprobs structured_outputs_regex",
    "an adapter answers as it is; ftswift export merges it": "merge_lora",
    "with no --prompt and no file, infer is a chat": "eval_human",
    "name the file to answer with --val_dataset": "dataset",
    "use --result_path": "result_dir save_result",
}

DEPLOY: UnsupportedFlags = {
    **_MODELS,
    **_LOADING,
    "only models that generate are served; ftswift infer scores with a classifier": (
        "task_type num_labels problem_type reranker_use_activation"
    ),
    "--device_map auto spreads a model over devices": "tensor_parallel_size ddp_backend ddp_timeout",
    "the cache is not quantized, and a request has a fixed limit of images": "quant_policy limit_mm_per_prompt",
    "an answer is text, chosen freely": "structured_outputs_regex",
    "the checkpoint always supplies the run's settings": (
        "load_args load_args_from_ckpt_dir new_special_tokens preserve_thinking norm_bbox"
    ),
    "a hub's token comes from its own login or variable": "hub_token",
    "the server writes no file; see ftswift infer and ftswift export": (
        "result_path result_dir save_result write_batch_size merge_lora_and_save save_safetensors safe_serialization "
        "max_shard_size overwrite_generation_config"
    ),
    "the server reads no rows; see ftswift infer": (
        "dataset dataset_* val_dataset val_dataset_shuffle cached_* custom_train_dataset_path custom_val_dataset_path "
        "load_data_args load_dataset_config split_dataset_ratio self_cognition_sample model_name model_author "
        "decision_* data_seed columns strict check_dataset_strategy streaming shuffle_buffer_size interleave_prob "
        "stopping_strategy download_mode load_from_cache_file lazy_tokenize remove_unused_columns "
        "disable_auto_column_mapping packing packing_* padding_free padding_side loss_scale is_binary_loss_scale "
        "eval_human metric"
    ),
}

EXPORT: UnsupportedFlags = {
    **_MODELS,
    **_SERVING,
    "there is no GPTQ or AWQ export; see --quant_method bnb and --to_gguf": (
        "quant_n_samples quant_seqlen quant_batch_size quant_device_map quant_output_dir group_size "
        "hqq_* bnb_4bit_quant_storage export_quantization_*"
    ),
    "--to_gguf and --to_ollama write the GGUF file themselves": "gguf_file",
    "merged weights are always safetensors": "save_safetensors safe_serialization",
    "a push writes its own message": "commit_message",
    "the checkpoint always supplies the run's settings": (
        "load_args load_args_from_ckpt_dir sft_type tuner_type template template_type system new_special_tokens "
        "enable_thinking max_pixels overwrite_generation_config"
    ),
    "a merge runs in one process, on the CPU": (
        "device_map_config device_map_config_path device_max_memory max_memory use_flash_attn ddp_backend ddp_timeout"
    ),
    "only --to_cached_dataset true reads rows": (
        "to_cached_dataset template_mode dataset dataset_* val_dataset val_dataset_* cached_* "
        "custom_train_dataset_path custom_val_dataset_path "
        "load_data_args load_dataset_config split_dataset_ratio train_dataset_sample "
        "show_dataset_sample self_cognition_sample model_name model_author decision_* data_seed columns strict "
        "check_dataset_strategy streaming shuffle_buffer_size interleave_prob stopping_strategy download_mode "
        "load_from_cache_file lazy_tokenize remove_unused_columns disable_auto_column_mapping max_length "
        "truncation_strategy packing packing_* padding_free padding_side loss_scale is_binary_loss_scale norm_bbox "
        "tools_prompt agent_template template_backend use_chat_template response_prefix preserve_thinking "
        "add_non_thinking_prefix disable_ignore_empty_think"
    ),
    "export generates no text; see ftswift infer": (
        "max_new_tokens do_sample temperature top_k top_p repetition_penalty num_beams stop_words stream logprobs "
        "top_logprobs structured_outputs_regex seed eval_human result_dir save_result verbose"
    ),
}

ROW_EXPORT: UnsupportedFlags = {
    "only conversations and plain text are exported; give other rows to the run itself": (
        "template_mode task_type num_labels problem_type"
    ),
}


def find_unsupported_reason(name: str, declined: UnsupportedFlags) -> str | None:
    """Returns why the flag or command `name` is not offered, or None if it is not listed."""
    for reason, names in declined.items():
        if any(fnmatchcase(name, pattern) for pattern in names.split()):
            return reason
    return None
