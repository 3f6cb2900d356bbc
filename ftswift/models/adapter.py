"""Reads a saved PEFT adapter's files, and loads the adapter onto a model."""

import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

from safetensors import SafetensorError
from safetensors.torch import save_file

from ftswift.models.load_errors import describe_load_error
from ftswift.models.vision.text_class import rename_in_config, text_class_renaming
from ftswift.models.vocabulary import grow_embeddings
from ftswift.models.weight_files import StoredWeights
from ftswift.storage.file_names import ADAPTER_CONFIG, ADAPTER_FILES, EXTRA_WEIGHTS
from ftswift.utils.errors import InputError
from ftswift.utils.json_files import read_json, write_json

PREFIX = "base_model.model."
OTHER_TASKS = ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS")
EMBEDDING_TENSOR = re.compile(r"((base_layer|original_module|modules_to_save|token_adapter)\.)*weight|lora_B\.weight")


def _is_pattern(text: Any) -> bool:
    try:
        return bool(re.compile(text))
    except (re.error, TypeError):
        return False


def _are_overrides(value: Any) -> bool:
    pairs = value.items() if isinstance(value, dict) else [] if not value else [(None, None)]
    return all(_is_pattern(key) and isinstance(number, int | float) and number > 0 for key, number in pairs)


CONFIG_CHECKS: dict[str, Callable[[Any], bool]] = {
    "r": lambda value: isinstance(value, int) and value > 0,
    "lora_alpha": lambda value: isinstance(value, int | float),
    "rank_pattern": _are_overrides,
    "alpha_pattern": _are_overrides,
    "trainable_token_indices": lambda value: isinstance(value, list | dict | None),
    "target_modules": lambda value: isinstance(value, list | None) or _is_pattern(value),
    "exclude_modules": lambda value: isinstance(value, list | None) or _is_pattern(value),
}


@dataclass(frozen=True)
class SavedAdapter:
    """A saved adapter is a PEFT config and its tensors on disk, checked but not loaded."""

    folder: Path
    config: dict[str, Any]
    tensors: StoredWeights
    extra: StoredWeights
    """The weights that were trained outside the adapter, by parameter name."""

    @classmethod
    def from_folder(cls, folder: Path) -> Self:
        """Opens the adapter in a folder, and raises if its files are missing or damaged."""
        file = next((folder / name for name in ADAPTER_FILES if (folder / name).is_file()), None)
        if file is None:
            raise InputError(f"{folder} has an adapter's config but no {ADAPTER_FILES[0]}. Copy it there.")
        config, extra = read_json(folder / ADAPTER_CONFIG), folder.glob(EXTRA_WEIGHTS)
        adapter = cls(folder, config, StoredWeights.from_files([file]), StoredWeights.from_files(extra))
        if not adapter.tensors:
            raise adapter.mismatch_error("it holds no tensors, as when a sharded model is saved without gathering it")
        if key := next(
            (key for key, is_valid in CONFIG_CHECKS.items() if key in config and not is_valid(config[key])), None
        ):
            raise InputError(f"{folder / ADAPTER_CONFIG}: {key} cannot be {config[key]!r}. Restore the file.")
        if str(config.get("init_lora_weights")).startswith("pissa_niter"):
            raise InputError(
                f"The adapter in {folder} was trained on a base that a random SVD had changed, and does not hold that "
                "change. Save it with PEFT's path_initial_model_for_weight_conversion, or train it with ftswift sft."
            )
        return adapter

    @property
    def trained_tokens(self) -> list[int]:
        """The ids of the tokens whose embedding rows the adapter trains."""
        indices = self.config.get("trainable_token_indices") or []
        return sorted(
            {index for part in (indices.values() if isinstance(indices, dict) else [indices]) for index in part}
        )

    def required_vocab_size(self, model: Any) -> int:
        """Returns the vocabulary size that the adapter's tensors need, or 0 if they do not depend on it."""
        embeddings = (model.get_input_embeddings(), model.get_output_embeddings())
        prefixes = [
            f"{PREFIX}{name}."
            for name, module in model.named_modules()
            if any(module is embedding for embedding in embeddings)
        ]
        rows = [index + 1 for index in self.trained_tokens]
        for prefix in prefixes:
            parts = {
                name.removeprefix(prefix): tensor for name, tensor in self.tensors.items() if name.startswith(prefix)
            }
            rows += [tensor.shape[0] for name, tensor in parts.items() if EMBEDDING_TENSOR.fullmatch(name)]
        return max(rows, default=0)

    def added_heads(self, model: Any) -> dict[str, str]:
        """Maps adapter keys to parameter names, for the modules that a subclass added to the model."""
        if self.config.get("task_type") in OTHER_TASKS:
            return {}
        known = {part for name in model.state_dict() for part in name.split(".")}
        saved_modules = tuple(f"{PREFIX}{module}." for module in self.config.get("modules_to_save") or ())
        trained = [*(key for key in self.tensors if key.startswith(saved_modules)), *self.extra]
        names = {key: key.removeprefix(PREFIX) for key in trained}
        return {key: name for key, name in names.items() if name.partition(".")[0] not in known}

    def renamed(self, rename: Callable[[str], str], folder: Path) -> Self:
        """Writes a copy with other module names into `folder`, and returns it."""
        write_json(folder / ADAPTER_CONFIG, rename_in_config(self.config, rename))
        for file, tensors in ((ADAPTER_FILES[0], self.tensors), (EXTRA_WEIGHTS, self.extra)):
            if tensors:
                save_file({rename(name): tensor.read() for name, tensor in tensors.items()}, folder / file)
        return self.from_folder(folder)

    def mismatch_error(self, reason: str) -> InputError:
        """Returns the error for an adapter that is damaged or belongs to another base model."""
        return InputError(
            f"The adapter in {self.folder} is damaged or does not fit its base model: {reason}. "
            "Check --ckpt_dir and --model."
        )


def load_adapter(model: Any, adapter: SavedAdapter, peft_name: str = "default", adapted: Any = None) -> Any:
    """Returns the model with the adapter loaded. For a further adapter, `adapted` is what the last call returned.

    A missing or unused tensor is an error, unless it is an added head's.
    """
    from peft import PeftModel  # a streamed merge has no need of it

    rename = text_class_renaming(model)
    if any(rename(name) != name for name in adapter.tensors):
        with TemporaryDirectory() as scratch:  # PEFT reads only from a folder
            return load_adapter(model, adapter.renamed(rename, Path(scratch)), peft_name, adapted)

    grow_embeddings(model, adapter.required_vocab_size(model))
    heads = adapter.added_heads(model)
    folder = str(adapter.folder.absolute())  # PEFT takes a relative path that has gone for a hub id
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Found (missing|unexpected) adapter keys|.*tie_word_embeddings=True")
            if adapted is None:
                adapted = PeftModel.from_pretrained(model, folder, peft_name)
            report = adapted.load_adapter(folder, peft_name)  # only this call says what it left out
        extra = {name: stored.read() for name, stored in adapter.extra.items()}
        unused = [name for name in report.unexpected_keys if not _is_duplicate(name, adapter.tensors)]
        unused += adapted.load_state_dict(extra, strict=False).unexpected_keys
    except (OSError, ValueError, KeyError, TypeError, RuntimeError, SafetensorError) as error:
        raise adapter.mismatch_error(describe_load_error(error, 200)) from error
    if unused := [name for name in unused if name not in heads]:
        raise InputError(
            f"The base model has no place for {len(unused)} tensors of {adapter.folder}, such as {min(unused)}. "
            "Check --model. A head that you added must lie at the top of your class, and train whole."
        )
    if report.missing_keys:
        raise adapter.mismatch_error(f"it lacks {min(report.missing_keys)}")
    return adapted


def _is_duplicate(name: str, tensors: StoredWeights) -> bool:
    """Tells whether a tensor is a duplicate: with a grown vocabulary, PEFT saves trained embeddings twice and loads
    them once.
    """
    if name not in tensors or not re.search(r"\.(modules_to_save|token_adapter)\.", name):
        return False
    same_shape = (other for other in tensors.values() if other.name != name and other.shape == tensors[name].shape)
    return any(other.read().equal(tensors[name].read()) for other in same_shape)
