"""What other tools' adapters, and those from a user's own Trainer, say about their base."""

from pathlib import Path
from typing import Any

from ftswift.arguments.model import QuantizationOptions
from ftswift.arguments.option import list_options
from ftswift.storage.file_names import ADAPTER_CONFIG, CONFIGURATION_FILE, RECORD_FILE
from ftswift.utils.errors import InputError
from ftswift.utils.hubs import HUB_ID
from ftswift.utils.json_files import read_json

SWIFT_ARGUMENTS = "args.json"


def read_adapter_settings(folder: Path) -> dict[str, Any]:
    """From ms-swift's three files, in the flags' own names. ftswift writes the first two as well."""
    files = [folder / name for name in (CONFIGURATION_FILE, RECORD_FILE, SWIFT_ARGUMENTS)]
    configuration, *flags = (read_json(file, "mend or remove it") if file.is_file() else {} for file in files)
    layers = (configuration.get("adapter_cfg") or {}, *flags)
    return {name: value for layer in layers for name, value in layer.items() if value is not None}


def find_base_model(folder: Path) -> tuple[str, str | None, str | None]:
    """Its name, its revision, and the hub on which the tool that trained it would have looked."""
    adapter, settings = read_json(folder / ADAPTER_CONFIG), read_adapter_settings(folder)
    name = str(adapter.get("base_model_name_or_path") or "")
    if name and Path(name).exists():
        return name, None, None
    # ms-swift leaves the training machine's cache folder in the adapter, and what the user typed in its own files.
    own = str(settings.get("model") or settings.get("model_id_or_path") or "")
    if own and Path(own).is_dir():
        return own, None, None
    if HUB_ID.fullmatch(own) and own != name:
        revision = settings.get("model_revision")
        return own, None if revision in ("master", "main") else revision, "hf" if settings.get("use_hf") else None
    if HUB_ID.fullmatch(name):
        return name, adapter.get("revision"), "hf"
    where = f"names {name} as its base, which is not here" if name else "does not name its base model"
    raise InputError(f"The adapter in {folder} {where}; add --model.")


def read_system_prompt(folder: Path) -> str | None:
    return str(read_adapter_settings(folder).get("system") or "") or None


def read_template_name(folder: Path) -> str | None:
    settings = read_adapter_settings(folder)
    return settings.get("template") or settings.get("template_type")


def read_quantization(folder: Path) -> QuantizationOptions:
    """Only bitsandbytes quantizes a base as it loads; with other methods, the base itself is quantized."""
    settings, values = read_adapter_settings(folder), {}
    if str(settings.get("quant_method", "bnb")).strip().lower() not in ("bnb", "bitsandbytes"):
        return QuantizationOptions()
    for flag in list_options(QuantizationOptions):
        if (value := next((settings[n] for n in (flag.name, *flag.aliases) if n in settings), None)) is not None:
            try:
                values[flag.name] = flag.read(value.removeprefix("torch.") if isinstance(value, str) else value)
            except InputError as error:
                raise InputError(f"The settings saved in {folder} cannot be used: {error}") from error
    return QuantizationOptions(**values) if values.get("quantization_bit") else QuantizationOptions()
