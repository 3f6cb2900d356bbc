"""Reading the base model and settings of an adapter from another tool, or from a user's own Trainer."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ftswift.arguments.model import CONTEXT_FLAGS, ROPE_TYPES, LoraOptions, ModelSourceOptions, QuantizationOptions
from ftswift.arguments.option import Option, list_options
from ftswift.arguments.task import HEAD_NAMES
from ftswift.storage.adapter_config import unlike_plain_lora
from ftswift.storage.file_names import ADAPTER_CONFIG, CONFIGURATION_FILE, RECORD_FILE
from ftswift.utils.errors import InputError
from ftswift.utils.hubs import HUB_ID
from ftswift.utils.json_files import read_json

SWIFT_ARGUMENTS = "args.json"
LORA_SHAPE = {
    "r": "lora_rank",
    "lora_alpha": "lora_alpha",
    "use_dora": "use_dora",
    "use_rslora": "use_rslora",
    "modules_to_save": "lora_modules_to_save",
}


def read_adapter_settings(folder: Path) -> dict[str, Any]:
    """Merges the settings in ms-swift's three files, by flag name. ftswift writes the first two as well."""
    files = [folder / name for name in (CONFIGURATION_FILE, RECORD_FILE, SWIFT_ARGUMENTS)]
    configuration, *flags = (read_json(file, "fix or remove it") if file.is_file() else {} for file in files)
    layers = (configuration.get("adapter_cfg") or {}, *flags)
    return {name: value for layer in layers for name, value in layer.items() if value is not None}


def find_base_model(folder: Path) -> tuple[str, str | None, str | None]:
    """Returns the adapter's base model: its name, its revision, and the hub that the training tool would have used."""
    adapter, settings = read_json(folder / ADAPTER_CONFIG), read_adapter_settings(folder)
    name = str(adapter.get("base_model_name_or_path") or "")
    if name and Path(name).exists():
        return name, None, None
    # ms-swift leaves the training machine's cache folder in the adapter, and what the user typed in its own files.
    typed_name = str(settings.get("model") or settings.get("model_id_or_path") or "")
    if typed_name and Path(typed_name).is_dir():
        return typed_name, None, None
    if HUB_ID.fullmatch(typed_name) and typed_name != name:
        revision = settings.get("model_revision")
        return (
            typed_name,
            None if revision in ("master", "main") else revision,
            "hf" if settings.get("use_hf") else None,
        )
    if HUB_ID.fullmatch(name):
        return name, adapter.get("revision"), "hf"
    where = f"names {name} as its base, which is not here" if name else "does not name its base model"
    raise InputError(f"The adapter in {folder} {where}; add --model.")


def read_system_prompt(folder: Path) -> str | None:
    """Returns the system prompt that the adapter was trained with, if its files say."""
    return str(read_adapter_settings(folder).get("system") or "") or None


def read_template_name(folder: Path) -> str | None:
    """Returns the name of the ms-swift template that the adapter was trained with, if any."""
    settings = read_adapter_settings(folder)
    return settings.get("template") or settings.get("template_type")


def read_quantization(folder: Path) -> QuantizationOptions:
    """Returns how the base was quantized in training.

    Only bitsandbytes quantizes on loading; with other methods, the base is stored quantized.
    """
    settings = read_adapter_settings(folder)
    if str(settings.get("quant_method", "bnb")).strip().lower() not in ("bnb", "bitsandbytes"):
        return QuantizationOptions()
    values = _read_flags(folder, list_options(QuantizationOptions), settings)
    return QuantizationOptions(**values) if values.get("quantization_bit") else QuantizationOptions()


def read_context(folder: Path) -> dict[str, Any]:
    """Returns the `--rope_scaling` and `--max_model_len` that the adapter was trained with, if any."""
    settings = read_adapter_settings(folder)
    saved = settings.get("rope_scaling")
    if isinstance(saved, dict) and saved.get("rope_type", saved.get("type")) not in ROPE_TYPES:
        return {}  # ms-swift has copied the base's own
    flags = (flag for flag in list_options(ModelSourceOptions) if flag.name in CONTEXT_FLAGS)
    return _read_flags(folder, flags, settings)


def read_trainable_config(folder: Path) -> dict[str, Any]:
    """Returns the config of an adapter to train further. One whose weights would then mean another model is refused."""
    config = read_json(folder / ADAPTER_CONFIG)
    if reason := unlike_plain_lora(config):
        raise InputError(
            f"The adapter in {folder} cannot be trained further, because {reason}. Merge it with "
            "ftswift export --merge_lora true, and give the result as --model."
        )
    return config


def read_lora_shape(folder: Path) -> dict[str, Any]:
    """Returns the LoRA flags with which a run can train the adapter further."""
    config = read_trainable_config(folder)
    settings = {flag: config[key] for key, flag in LORA_SHAPE.items() if key in config}
    if config.get("task_type") == "SEQ_CLS":  # PEFT lists all of its names for a head, whichever the model has
        whole = settings.get("lora_modules_to_save") or ()
        settings["lora_modules_to_save"] = [name for name in whole if name not in HEAD_NAMES] or None
    return _read_flags(folder, list_options(LoraOptions), settings)


def _read_flags(folder: Path, flags: Iterable[Option], settings: Mapping[str, Any]) -> dict[str, Any]:
    values = {}
    for flag in flags:
        if (value := next((settings[n] for n in (flag.name, *flag.aliases) if n in settings), None)) is not None:
            try:
                values[flag.name] = flag.read(value.removeprefix("torch.") if isinstance(value, str) else value)
            except InputError as error:
                raise InputError(f"The settings saved in {folder} cannot be used: {error}") from error
    return values
