"""Loading a checkpoint's weights into a live model: all of them, or an error.

The Trainer's own loading only warns about missing weights, and misses those that `save_pretrained` writes under other
names, such as the experts of a mixture.
"""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel, get_peft_model_state_dict, set_peft_model_state_dict
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import PreTrainedModel

from ftswift.models import pissa
from ftswift.models.classifier import is_in_head
from ftswift.models.vision.parts import ModelParts
from ftswift.models.vision.text_class import text_class_renaming
from ftswift.models.weight_files import StoredWeights
from ftswift.storage.file_names import ADAPTER_CONFIG, ADAPTER_FILES, EXTRA_WEIGHTS, MODEL_SHARDS, UNLOADED_WEIGHTS
from ftswift.storage.shard_files import ShardFolder
from ftswift.utils.errors import InputError, one_line
from ftswift.utils.json_files import read_json
from ftswift.utils.weight_conversions import WeightConversions
from ftswift_backends.base import Backend, full_shape

StateDict = dict[str, Tensor]

ADAPTER_SHAPE = ("peft_type", "r", "lora_alpha", "use_rslora", "use_dora", "rank_pattern", "alpha_pattern")
MODEL_FILES = ("model.safetensors", "pytorch_model.bin")


def load_weights(model: nn.Module, folder: Path) -> None:
    """Loads a checkpoint's adapters or full weights into `model`, and raises if any is missing or left over."""
    with reject_unsafe_pickles(folder):
        try:
            missing, unexpected = (_load_adapters if isinstance(model, PeftModel) else _load_full_model)(model, folder)
        except (RuntimeError, OSError, SafetensorError) as error:
            raise _mismatch_error(folder, f"its weights could not be loaded ({one_line(error, 200)})") from error
    _require_all(folder, missing, unexpected)


def load_weight_shards(model: nn.Module, folder: Path, backend: Backend) -> None:
    """Loads this rank's part of a sharded checkpoint's weights, and raises if any is missing or left over."""
    if isinstance(model, PeftModel):
        raise _mismatch_error(folder, "it holds a full model, and this run trains an adapter")
    stored, own = ShardFolder.open(folder / MODEL_SHARDS), model.state_dict(keep_vars=True)
    loaded = {storage_id(tensor) for name, tensor in own.items() if name in stored}
    _require_all(
        folder, {name for name, tensor in own.items() if storage_id(tensor) not in loaded}, stored.keys() - own
    )
    for name, reader in stored.items():
        if reader.shape != (shape := full_shape(own[name])):
            raise _mismatch_error(folder, f"{name} is {list(reader.shape)}, not {list(shape)}")
    for name, reader in stored.items():
        backend.load_shard(own[name], reader)


def _require_all(folder: Path, missing: set[str], unexpected: set[str]) -> None:
    if missing:
        raise _mismatch_error(folder, f"it lacks {len(missing)} of the model's weights, such as {min(missing)}")
    if unexpected:
        raise _mismatch_error(folder, f"the model lacks {len(unexpected)} of its weights, such as {min(unexpected)}")


@contextmanager
def reject_unsafe_pickles(folder: Path) -> Iterator[None]:
    """Explains torch's refusal of a file that holds more than tensors.

    Its files are only ever read with `weights_only`.
    """
    try:
        yield
    except pickle.UnpicklingError as error:
        raise InputError(
            f"A file in {folder} holds more than tensors and plain values. Loading it could run code, so it is "
            "refused. If the weights are sound, add --resume_only_model."
        ) from error


def adapter_folder(folder: Path, adapter: str) -> Path:
    """Returns the folder in which PEFT saves the adapter of this name."""
    return folder if adapter == "default" else folder / adapter


def adapter_weights(model: PeftModel) -> list[Tensor]:
    """Returns the live tensors that PEFT would save. PEFT is given meta tensors, since it would gather sharded ones."""
    live = model.state_dict(keep_vars=True)
    placeholders = {name: torch.empty(full_shape(tensor), device="meta") for name, tensor in live.items()}
    states = [
        get_peft_model_state_dict(model, placeholders, name, save_embedding_layers=False) for name in model.peft_config
    ]
    live_by_placeholder = {id(placeholders[name]): tensor for name, tensor in live.items()}
    return [live_by_placeholder.get(id(tensor), tensor) for state in states for tensor in state.values()]


def trained_outside_adapters(model: nn.Module) -> list[str]:
    """Returns the names of the weights that the user unfroze by hand, which PEFT does not save."""
    if not isinstance(model, PeftModel):
        return []
    saved = set(map(id, adapter_weights(model)))
    return [name for name, weight in model.named_parameters() if weight.requires_grad and id(weight) not in saved]


def _load_adapters(model: PeftModel, folder: Path) -> tuple[set[str], set[str]]:
    missing = {name for name, weight in model.named_parameters() if weight.requires_grad}
    unexpected: set[str] = set()
    for name, config in model.peft_config.items():
        adapter_dir = adapter_folder(folder, name)
        if len(model.peft_config) == 1 and not adapter_dir.is_dir():
            adapter_dir = folder
        file = next((adapter_dir / file for file in ADAPTER_FILES if (adapter_dir / file).is_file()), None)
        if file is None:
            raise _mismatch_error(folder, f"it has no adapter named {name!r}")
        _check_adapter_shape(
            pissa.to_saved_config(config.to_dict()) if pissa.has_initial_weights(model) else config.to_dict(),
            adapter_dir,
        )
        rename = text_class_renaming(model.get_base_model())
        state = pissa.from_saved_state(model, {rename(key): tensor for key, tensor in _read_state_dict(file).items()})
        saved_config = read_json(adapter_dir / ADAPTER_CONFIG)
        if not saved_config.get("trainable_token_indices"):
            state = _token_rows(model, name) | state
        if config.task_type == "SEQ_CLS" and saved_config.get("task_type") == "CAUSAL_LM":
            state = _new_head(model, name) | {key: it for key, it in state.items() if ".lm_head." not in key}
        result = set_peft_model_state_dict(model, state, adapter_name=name)
        missing &= set(result.missing_keys)
        unexpected |= set(result.unexpected_keys)
        if config.is_prompt_learning:  # PEFT loads these by another route, and reports them wrongly
            missing = {key for key in missing if not key.startswith(f"prompt_encoder.{name}.embedding.")}
            unexpected.discard("prompt_embeddings")
    if (folder / EXTRA_WEIGHTS).is_file():
        result = model.load_state_dict(_read_state_dict(folder / EXTRA_WEIGHTS), strict=False)
        missing &= set(result.missing_keys)
        unexpected |= set(result.unexpected_keys)
    return missing, unexpected


def _token_rows(model: PeftModel, adapter: str) -> StateDict:
    """Returns the model's trainable token rows, for a checkpoint that trained none and so left them at the base's
    values.
    """
    if not getattr(model.peft_config[adapter], "trainable_token_indices", None):
        return {}
    state = get_peft_model_state_dict(model, adapter_name=adapter, save_embedding_layers=False)
    return {name: rows.clone() for name, rows in state.items() if name.endswith("trainable_tokens_delta")}


def _new_head(model: PeftModel, adapter: str) -> StateDict:
    """Returns a classifier's head as it is, for a warm start from a language model's adapter."""
    state = get_peft_model_state_dict(model, adapter_name=adapter, save_embedding_layers=False)
    return {name: weight.clone() for name, weight in state.items() if is_in_head(name)}


def _check_adapter_shape(now: dict[str, Any], adapter_dir: Path) -> None:
    saved = read_json(adapter_dir / ADAPTER_CONFIG)
    for key in ADAPTER_SHAPE:
        if key in saved and key in now and (saved[key] or None) != (now[key] or None):
            raise _mismatch_error(
                adapter_dir, f"its adapter has {key}={saved[key]}, and this run's has {key}={now[key]}"
            )


def _load_full_model(model: nn.Module, folder: Path) -> tuple[set[str], set[str]]:
    files = _model_files(folder)
    missing, unexpected = _load_states(model, map(_read_state_dict, files))
    if (missing or unexpected) and isinstance(model, PreTrainedModel):
        # Some models, such as mixtures of experts, are stored under their original names and in other shapes.
        stored = StoredWeights.from_files(files)
        conversions = WeightConversions(model, stored)
        states = (conversions.convert(weight, lambda name: stored[name].read()) for weight in conversions.sources)
        rename = text_class_renaming(model)
        missing, unexpected = _load_states(model, ({rename(key): it for key, it in each.items()} for each in states))
        parts = ModelParts.of(model)
        if missing == {name for name in model.state_dict() if parts.part_of(name) != "language"}:
            return set(), unexpected  # it was trained on the text-only class, so the rest is the base's
    return missing, unexpected


def _load_states(model: nn.Module, states: Iterator[StateDict]) -> tuple[set[str], set[str]]:
    own = model.state_dict(keep_vars=True)
    missing, unexpected = set(own), set()
    for state in states:
        result = model.load_state_dict(state, strict=False)
        missing &= set(result.missing_keys)
        unexpected |= set(result.unexpected_keys)
    loaded = {storage_id(tensor) for name, tensor in own.items() if name not in missing}
    return {name for name in missing if storage_id(own[name]) not in loaded}, unexpected  # tied ones came too


def storage_id(tensor: Tensor) -> int:
    """Returns a number that is the same for tied weights.

    A tensor that an engine holds has no memory of its own, so its Python id serves.
    """
    has_memory = type(tensor) in (Tensor, nn.Parameter) and tensor.numel() and tensor.device.type not in ("xla", "meta")
    return tensor.data_ptr() if has_memory else id(tensor)


def _model_files(folder: Path) -> list[Path]:
    for name in MODEL_FILES:
        if (folder / name).is_file():
            return [folder / name]
        if (index := folder / f"{name}.index.json").is_file():
            return [
                folder / shard for shard in sorted(set(read_json(index)["weight_map"].values()) - {UNLOADED_WEIGHTS})
            ]
    raise _mismatch_error(folder, "it holds an adapter, and this run trains the full model")


def _read_state_dict(file: Path) -> StateDict:
    if file.suffix == ".safetensors":
        return load_file(file)
    return torch.load(file, map_location="cpu", weights_only=True)


def _mismatch_error(folder: Path, reason: str) -> InputError:
    return InputError(
        f"{folder} does not fit this run's model: {reason}. Repeat the run's own model and LoRA settings."
    )
