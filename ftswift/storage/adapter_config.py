"""What the settings in a PEFT `adapter_config.json` mean for the model."""

from collections.abc import Mapping
from typing import Any

INITS_THAT_KEEP_THE_BASE = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
SCALE_SETTINGS = ("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora")
# Settings that ftswift obeys or that cannot change the model. Any other that is set may.
KNOWN_SETTINGS = {
    *SCALE_SETTINGS,
    *("peft_type", "use_dora", "init_lora_weights"),
    *("modules_to_save", "trainable_token_indices", "bias", "fan_in_fan_out", "ensure_weight_tying"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "lora_dropout", "task_type"),
    *("base_model_name_or_path", "revision", "inference_mode", "peft_version", "auto_mapping", "eva_config"),
    *("megatron_core", "qalora_group_size", "lora_dtype", "lorap_lr_ratio", "lorap_emb_lr", "target_parameters"),
}


def init_changes_base(config: Mapping[str, Any]) -> bool:
    """Tells whether the adapter's initialization changed the base's weights, as PiSSA's does."""
    return str(config.get("init_lora_weights", True)).lower() not in INITS_THAT_KEEP_THE_BASE


def unlike_plain_lora(config: Mapping[str, Any]) -> str | None:
    """Says why the adapter is more than LoRA matrices on the base as it is stored, if it is."""
    if config.get("peft_type") != "LORA":
        return f"it is of type {config.get('peft_type')}"
    if init_changes_base(config):
        return f"its {config['init_lora_weights']} initialization must be subtracted from the base again"
    return next((f"it sets {name}" for name, value in config.items() if value and name not in KNOWN_SETTINGS), None)
