"""Files that go beside the weights: ModelScope's `configuration.json`, and copies from the base model's folder."""

import json
import logging
import os
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache
from peft import PeftModel
from torch import nn

from ftswift.models.loading import DTYPES
from ftswift.storage import file_names
from ftswift.storage.run_record import RunRecord
from ftswift.utils.errors import InputError
from ftswift.utils.hubs import HUB_ID
from ftswift.utils.json_files import read_json

logger = logging.getLogger(__name__)

WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")
RESERVED = {
    *(
        file_names.MANIFEST_FILE,
        file_names.RESUME_STATE_FILE,
        file_names.RECORD_FILE,
        file_names.TRAINER_STATE_FILE,
        file_names.ARGUMENTS_FILE,
    ),
    *(file_names.CONFIGURATION_FILE, file_names.ADAPTER_CONFIG, *file_names.RESUME_FILES, "scaler.pt", "config.json"),
    *(file_names.MODEL_SHARDS, file_names.OPTIMIZER_SHARDS),
}


def is_modelscope_model(model: nn.Module) -> bool:
    """Says whether the model subclasses ModelScope's `Model`.

    It goes by name, since importing modelscope takes seconds.
    """
    return any(kind.__name__ == "Model" and kind.__module__.startswith("modelscope.") for kind in type(model).__mro__)


def find_base_folder(model: Any) -> Path | None:
    """Returns the local folder that the model was loaded from, without asking a hub."""
    name = str(getattr(model, "model_dir", None) or getattr(model, "name_or_path", None) or "")
    if name and Path(name).is_dir():
        return Path(name)
    if not HUB_ID.fullmatch(name):
        return None
    cached = try_to_load_from_cache(name, "config.json", revision=getattr(model.config, "_commit_hash", None))
    return Path(cached).parent if isinstance(cached, str) else None


def locate_additional_files(requested: Iterable[str], base: Path | None, run: Path) -> dict[str, Path]:
    """Resolves `--additional_saved_files`: from each name in a checkpoint to its source, in the base model's folder or
    else at the path given.
    """
    located = {}
    for entry in requested:
        path = Path(entry).expanduser()
        inside_base = not path.is_absolute() and ".." not in path.parts and path.name
        if base is not None and inside_base and (base / path).exists():
            name, source = path.as_posix(), base / path
        elif path.exists():
            name, source = path.resolve().name if path.name in ("", "..") else path.name, path.absolute()
        else:
            where = f"in {base} or here" if base else "here"
            raise InputError(f"--additional_saved_files {entry}: no such file or folder {where}. Check the name.")
        if name in RESERVED or name in located or file_names.WEIGHTS_NAME.fullmatch(name):
            raise InputError(f"--additional_saved_files {entry}: a checkpoint has a {name} already. Rename it.")
        if run.resolve().is_relative_to(source.resolve()):
            raise InputError(f"--additional_saved_files {entry} holds the run's own folder. Name what is in it.")
        for file in (source, *source.rglob("*")):
            if not os.access(file, os.R_OK):
                raise InputError(f"--additional_saved_files {entry}: {file} cannot be read. Fix or remove it.")
        located[name] = source
    return located


def inherited_files(model: nn.Module, base: Path | None) -> dict[str, Path]:
    """Returns the base model's files that a full checkpoint needs and `save_pretrained` does not write."""
    if base is None or isinstance(model, PeftModel):
        return {}
    if not is_modelscope_model(model):
        return {
            path.name: path
            for path in base.glob("*.json")
            if file_names.PROCESSOR_FILE.fullmatch(path.name) and path.name != "chat_template.json"
        }
    return {
        path.name: path
        for path in base.iterdir()
        if path.is_file()
        and path.name not in RESERVED - {"config.json"}
        and not (path.name.startswith((".", "_")) or path.suffix in WEIGHT_SUFFIXES)
        and not file_names.WEIGHTS_NAME.fullmatch(path.name)
    }


def copy_files(sources: Mapping[str, Path], folder: Path) -> None:
    """Copies files and folders into a checkpoint, following links as a hub's cache needs.

    What the Trainer has just written wins, except PEFT's blank README.
    """
    for name, source in sources.items():
        if (target := folder / name).exists() and name != "README.md":
            continue
        if not os.access(source, os.R_OK):
            logger.warning("%s can no longer be read, and is left out of this checkpoint.", source)
        elif source.is_dir():
            copy_files({entry.name: entry for entry in source.iterdir()}, target)
        else:
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, target)


def base_configuration(base: Path | None) -> dict[str, Any]:
    """Reads the base model's `configuration.json`; empty if it has none."""
    inherited = base / file_names.CONFIGURATION_FILE if base else None
    return read_json(inherited, "repair or remove it") if inherited and inherited.is_file() else {}


def write_configuration(folder: Path, model: Any, inherited: dict[str, Any], record: RunRecord | None) -> None:
    """Writes ModelScope's `configuration.json`: the base's keys, the task, and an adapter's settings."""
    content = {"framework": "pytorch", "task": _task(model), **inherited}
    content.pop("adapter_cfg", None)
    if isinstance(model, PeftModel):
        content["adapter_cfg"] = _adapter_settings(model, record)
    (folder / file_names.CONFIGURATION_FILE).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def _task(model: Any) -> str:
    """Returns the model's task, as ModelScope names it."""
    if hasattr(model, "can_generate") and model.can_generate():
        return "text2text-generation" if model.config.is_encoder_decoder else "text-generation"
    base = model.get_base_model() if isinstance(model, PeftModel) else model
    heads = {"ForSequenceClassification": "text-classification", "ForTokenClassification": "token-classification"}
    return next((task for head, task in heads.items() if type(base).__name__.endswith(head)), "other")


def _adapter_settings(model: PeftModel, record: RunRecord | None) -> dict[str, Any]:
    adapter = model.peft_config[model.active_adapters[0]]
    model_dtype = getattr(model, "dtype", None)
    return {
        "model_id_or_path": record.base_model.name if record else adapter.base_model_name_or_path,
        "model_revision": record.base_model.revision if record else adapter.revision,
        "sft_type": adapter.peft_type.value.lower(),
        "tuner_backend": "peft",
        "template_type": record.template_type if record else None,
        "dtype": record.dtype
        if record
        else next((name for name, dtype in DTYPES.items() if dtype == model_dtype), None),
        "system": record.system if record else None,
        **_quantization(getattr(getattr(model, "config", None), "quantization_config", None)),
    }


def _quantization(config: Any) -> dict[str, Any]:
    if config is None:
        return {}
    settings = config if isinstance(config, dict) else config.to_dict()
    bits = 4 if settings.get("load_in_4bit") else 8 if settings.get("load_in_8bit") else settings.get("bits")
    described = {"quant_method": settings.get("quant_method"), "quantization_bit": bits}
    if settings.get("load_in_4bit"):
        described["bnb_4bit_comp_dtype"] = str(settings["bnb_4bit_compute_dtype"])
        described |= {name: settings[name] for name in ("bnb_4bit_quant_type", "bnb_4bit_use_double_quant")}
    return described
