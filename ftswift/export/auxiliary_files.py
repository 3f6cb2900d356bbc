"""Writing the files beside merged weights.

The base's files are copied, since a newer schema would break older servers.
"""

import re
import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ftswift.checkpoint.save.base_files import BaseFiles, edited_config
from ftswift.checkpoint.save.eos_token import SavedEosToken
from ftswift.data.images.processor import VisionProcessor
from ftswift.data.preprocessor import load_config, load_tokenizer
from ftswift.models.remote_code import find_remote_code_files
from ftswift.models.source import NAMED_TEMPLATES, ModelSource
from ftswift.storage.file_names import PROCESSOR_FILE, TOKENIZER_FILE
from ftswift.utils.json_files import read_json, write_json

OTHER_FILE = re.compile(r"configuration\.json|(LICEN[CS]E|NOTICE).*")
TOKEN_SETTINGS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")


def write_config(source: ModelSource, folder: Path, dtype: torch.dtype, changes: Mapping[str, Any]) -> None:
    """Writes the base's `config.json` with the merged dtype, the run's context and `changes`."""
    config, name = read_json(source.folder / "config.json"), str(dtype).removeprefix("torch.")
    if source.changes_context:
        stored = load_config(replace(source, rope_scaling=None, max_model_len=None))
        config = edited_config(config, stored.to_dict(), load_config(source).to_dict())
    for part in (config, *(value for value in config.values() if isinstance(value, dict))):
        part |= {key: name for key in ("dtype", "torch_dtype") if key in part}
        part.pop("quantization_config", None)
    if "dtype" not in config:
        config["torch_dtype"] = name
    for key, value in changes.items():
        config.get("text_config", config)[key] = value
        if key in config or key == "tie_word_embeddings":
            config[key] = value
    write_json(folder / "config.json", config)


def write_generation_config(source: ModelSource, folder: Path, end_of_turn: int | None) -> None:
    """Writes the base's `generation_config.json`, with the end-of-turn token among its stop tokens."""
    if (source.folder / "generation_config.json").is_file():
        settings = read_json(source.folder / "generation_config.json")
    else:
        config = read_json(source.folder / "config.json")
        settings = {key: config[key] for key in TOKEN_SETTINGS if key in config}
    stops = settings.get("eos_token_id")
    stops = [stops] if isinstance(stops, int) else list(stops or [])
    if end_of_turn is not None and end_of_turn not in stops:
        settings["eos_token_id"] = [*stops, end_of_turn]
        settings.pop("_from_model_config", None)  # or it could be rebuilt from the model's config
    write_json(folder / "generation_config.json", settings)


def write_classifier_config(model: Any, pad_token_id: int, folder: Path) -> None:
    """Turns the base's `config.json` in `folder` into the classifier's."""
    config = read_json(folder / "config.json")
    config["architectures"] = [type(model).__name__]
    config |= {key: getattr(model.config, key) for key in ("id2label", "label2id", "problem_type")}
    config.get("text_config", config)["pad_token_id"] = pad_token_id
    write_json(folder / "config.json", config)


def write_tokenizer(source: ModelSource, checkpoint: Path, trained: Any, folder: Path) -> None:
    """Writes the `trained` tokenizer, and copies the processor's files, the licence and any remote code."""
    _copy(source.folder, folder, OTHER_FILE)
    for name in find_remote_code_files(source.folder):
        shutil.copyfile(source.folder / name, folder / name)
    for origin in (source.folder, checkpoint):
        _copy(origin, folder, PROCESSOR_FILE)
    original = load_tokenizer(source)
    trained.padding_side = original.padding_side
    if _tokenizer_signature(original) != _tokenizer_signature(trained):
        trained.save_pretrained(folder)
        BaseFiles(source.folder).restore_tokenizer(folder, type(trained))
    else:
        _copy(source.folder, folder, TOKENIZER_FILE)
        if (source.folder / NAMED_TEMPLATES).is_dir():
            shutil.copytree(source.folder / NAMED_TEMPLATES, folder / NAMED_TEMPLATES, copy_function=shutil.copyfile)
    if trained.chat_template and trained.chat_template != original.chat_template:
        _write_templates(trained.chat_template, folder)


def _write_templates(given: str | Mapping[str, str], folder: Path) -> None:
    """Writes the chat templates in each place where some version of transformers looks."""
    named = {"default": given} if isinstance(given, str) else given
    for name, template in named.items():
        path = folder / ("chat_template.jinja" if name == "default" else f"{NAMED_TEMPLATES}/{name}.jinja")
        path.parent.mkdir(exist_ok=True)
        path.write_text(template, encoding="utf-8")
    inline = given if isinstance(given, str) else [{"name": name, "template": text} for name, text in named.items()]
    path = folder / "tokenizer_config.json"
    write_json(path, (read_json(path) if path.is_file() else {}) | {"chat_template": inline})
    if isinstance(given, str) and (older := folder / "chat_template.json").is_file():
        write_json(older, {"chat_template": given})


def copy_eos_token(source: ModelSource, checkpoint: Path, trained: Any, folder: Path) -> None:
    """Copies the checkpoint's EOS token if it differs from the base's, as after `--save_eos_token`."""
    path = checkpoint / "generation_config.json"
    is_only_stop = path.is_file() and read_json(path).get("eos_token_id", ()) == trained.eos_token_id
    if is_only_stop and trained.eos_token and load_tokenizer(source).eos_token != trained.eos_token:
        SavedEosToken(trained.eos_token, trained.eos_token_id, None).write_id(folder)


def write_processor(vision: VisionProcessor, folder: Path) -> None:
    """Writes a vision-language run's processor, with the run's chat template."""
    vision.save(folder)
    if isinstance(template := vision.tokenizer.chat_template, str):
        (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
        if (older := folder / "chat_template.json").is_file():  # a processor reads this one first
            write_json(older, {"chat_template": template})


def _tokenizer_signature(tokenizer: Any) -> tuple[Any, ...]:
    return len(tokenizer), tokenizer.get_added_vocab(), tokenizer.bos_token, tokenizer.eos_token


def _copy(origin: Path, folder: Path, names: re.Pattern[str]) -> None:
    for path in origin.iterdir():
        if names.fullmatch(path.name) and path.is_file():
            shutil.copyfile(path, folder / path.name)
