"""A saved PEFT adapter: what its files hold, and putting it on a model."""

import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from safetensors import SafetensorError

from ftswift.models.vocabulary import grow_embeddings
from ftswift.models.weight_files import StoredWeights
from ftswift.storage.file_names import ADAPTER_CONFIG, ADAPTER_FILES, EXTRA_WEIGHTS
from ftswift.utils.errors import InputError, one_line
from ftswift.utils.json_files import read_json

PREFIX = "base_model.model."
OTHER_TASKS = ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS")
TABLE_PART = re.compile(r"((base_layer|original_module|modules_to_save|token_adapter)\.)*weight|lora_B\.weight")


def _is_pattern(text: Any) -> bool:
    try:
        return bool(re.compile(text))
    except (re.error, TypeError):
        return False


def _are_overrides(value: Any) -> bool:
    pairs = value.items() if isinstance(value, dict) else [] if not value else [(None, None)]
    return all(_is_pattern(key) and isinstance(number, int | float) and number > 0 for key, number in pairs)


CHECKS: dict[str, Callable[[Any], bool]] = {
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
    folder: Path
    config: dict[str, Any]
    tensors: StoredWeights
    extra: StoredWeights
    """Weights that trained beside it, by parameter name."""

    @classmethod
    def from_folder(cls, folder: Path) -> Self:
        file = next((folder / name for name in ADAPTER_FILES if (folder / name).is_file()), None)
        if file is None:
            raise InputError(f"{folder} has an adapter's config but no {ADAPTER_FILES[0]}. Copy it there.")
        config, extra = read_json(folder / ADAPTER_CONFIG), folder.glob(EXTRA_WEIGHTS)
        adapter = cls(folder, config, StoredWeights.from_files([file]), StoredWeights.from_files(extra))
        if not adapter.tensors:
            raise adapter.mismatch_error("it holds no tensors, as when a sharded model is saved without gathering it")
        if key := next((key for key, is_valid in CHECKS.items() if key in config and not is_valid(config[key])), None):
            raise InputError(f"{folder / ADAPTER_CONFIG}: {key} cannot be {config[key]!r}. Restore the file.")
        if str(config.get("init_lora_weights")).startswith("pissa_niter"):
            raise InputError(
                f"The adapter in {folder} was trained on a base that a random SVD had changed, and does not hold that "
                "change. Save it with PEFT's path_initial_model_for_weight_conversion, or train it with ftswift sft."
            )
        return adapter

    @property
    def trained_tokens(self) -> list[int]:
        indices = self.config.get("trainable_token_indices") or []
        return sorted(
            {index for part in (indices.values() if isinstance(indices, dict) else [indices]) for index in part}
        )

    def required_vocab_size(self, model: Any) -> int:
        """In the vocabulary that it was trained with, if that was grown."""
        tables = (model.get_input_embeddings(), model.get_output_embeddings())
        starts = [f"{PREFIX}{name}." for name, module in model.named_modules() if any(module is t for t in tables)]
        rows = [index + 1 for index in self.trained_tokens]
        for start in starts:
            parts = {name.removeprefix(start): each for name, each in self.tensors.items() if name.startswith(start)}
            rows += [each.shape[0] for name, each in parts.items() if TABLE_PART.fullmatch(name)]
        return max(rows, default=0)

    def added_heads(self, model: Any) -> dict[str, str]:
        """The tensors of whole modules that a subclass put beside the model's own: their names here, and there."""
        if self.config.get("task_type") in OTHER_TASKS:
            return {}
        known = {part for name in model.state_dict() for part in name.split(".")}
        whole = tuple(f"{PREFIX}{module}." for module in self.config.get("modules_to_save") or ())
        trained = [*(key for key in self.tensors if key.startswith(whole)), *self.extra]
        names = {key: key.removeprefix(PREFIX) for key in trained}
        return {key: name for key, name in names.items() if name.partition(".")[0] not in known}

    def mismatch_error(self, reason: str) -> InputError:
        return InputError(
            f"The adapter in {self.folder} is damaged or does not fit its base model: {reason}. "
            "Check --ckpt_dir and --model."
        )


def load_adapter(model: Any, adapter: SavedAdapter) -> Any:
    """Every tensor but those of added heads finds its place, or it is an error."""
    from peft import PeftModel  # a streamed merge has no need of it

    grow_embeddings(model, adapter.required_vocab_size(model))
    heads = adapter.added_heads(model)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Found (missing|unexpected) adapter keys|.*tie_word_embeddings=True")
            adapted = PeftModel.from_pretrained(model, str(adapter.folder))
            report = adapted.load_adapter(str(adapter.folder), "default")  # only this call says what it left out
        extra = {name: stored.read() for name, stored in adapter.extra.items()}
        unused = [name for name in report.unexpected_keys if not _is_a_repeat(name, adapter.tensors)]
        unused += adapted.load_state_dict(extra, strict=False).unexpected_keys
    except (OSError, ValueError, KeyError, TypeError, RuntimeError, SafetensorError) as error:
        raise adapter.mismatch_error(one_line(error, 200)) from error
    if unused := [name for name in unused if name not in heads]:
        raise InputError(
            f"The base model has no place for {len(unused)} tensors of {adapter.folder}, such as {min(unused)}. "
            "Check --model. A head that you added must lie at the top of your class, and train whole."
        )
    if report.missing_keys:
        raise adapter.mismatch_error(f"it lacks {min(report.missing_keys)}")
    return adapted


def _is_a_repeat(name: str, tensors: StoredWeights) -> bool:
    """With a grown vocabulary, PEFT saves a table's trained values twice and loads them once."""
    if name not in tensors or not re.search(r"\.(modules_to_save|token_adapter)\.", name):
        return False
    alike = (other for other in tensors.values() if other.name != name and other.shape == tensors[name].shape)
    return any(other.read().equal(tensors[name].read()) for other in alike)
