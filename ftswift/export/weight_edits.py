"""Reading an adapter as one edit for each of the base's tensors.

Only known settings and tensors are streamed. Anything else sends the merge through PEFT, so that a new PEFT feature is
never dropped in silence.
"""

import math
import re
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from ftswift.export.expert_lora import ExpertPart
from ftswift.export.model_layout import ModelLayout
from ftswift.models.adapter import PREFIX, SavedAdapter
from ftswift.models.weight_files import StoredTensor
from ftswift.storage.adapter_config import unlike_plain_lora

LORA_PART = re.compile(r"(.+)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(\.weight)?")
TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"
WRAPPERS = re.compile(r"\.(base_layer|original_module|token_adapter|modules_to_save)(?=\.)")


class NotStreamableError(Exception):
    """The merge must go through PEFT. The message gives the reason, in words that follow "because"."""


@dataclass
class LoraWeights:
    """One weight's LoRA matrices on disk, with their rank and scale."""

    rank: int
    scale: float
    parts: dict[str, StoredTensor] = field(default_factory=dict)
    """`A`, `B` and perhaps `magnitude_vector`."""
    on_embedding: bool = False
    experts: ExpertPart | None = None


@dataclass
class WeightEdit:
    """The changes to one base tensor, in the order in which they apply: a full replacement, new token rows, LoRA."""

    replacement: StoredTensor | None = None
    rows: tuple[list[int], StoredTensor] | None = None
    lora: LoraWeights | None = None


def read_edits(adapter: SavedAdapter, layout: ModelLayout) -> dict[str, WeightEdit]:
    """Returns the adapter's edits by each weight's name in the loaded model, or by its stored name if loading converts
    it.
    """
    config = adapter.config
    if reason := unlike_plain_lora(config):
        raise NotStreamableError(reason)
    edits: dict[str, WeightEdit] = {}
    copies: dict[str, StoredTensor] = {}

    def edit_for(name: str) -> WeightEdit:
        return edits.setdefault(name, WeightEdit())

    heads, wrapped = layout.added_heads(adapter), _wrapped_parameters(config, layout)
    stacks = {name for name in wrapped.values() if layout.weights[name].ndim == 3}
    for key, stored in (adapter.tensors | adapter.extra).items():
        if key in heads:
            continue
        key = key.removeprefix(PREFIX)
        if match := LORA_PART.fullmatch(key):
            parameter = wrapped.get(match[1], "")
            edit = edit_for(
                parameter if parameter in stacks else _weight_name(parameter or f"{match[1]}.weight", layout)
            )
            target = parameter or match[1]
            edit.lora = edit.lora or LoraWeights(_setting(config, "r", "rank_pattern", target), _scale(config, target))
            edit.lora.parts[match[2].removeprefix("embedding_")] = stored
            edit.lora.on_embedding |= match[2].startswith("embedding_")
        elif key.endswith(TOKEN_ROWS):
            module = key.removesuffix(TOKEN_ROWS)
            for name in layout.tied_with(_weight_name(f"{module}.weight", layout)):
                # A tied head follows the embedding, unless it has rows of its own.
                if name == f"{module}.weight" or edit_for(name).rows is None:
                    edit_for(name).rows = _token_indices(config, module), stored
        elif _is_saved_module(config, key):
            copies[_weight_name(WRAPPERS.sub("", key), layout)] = stored
        else:
            for name in layout.tied_with(_weight_name(WRAPPERS.sub("", key), layout)):
                edit_for(name).replacement = stored
    for name, stored in copies.items():
        edit_for(name).replacement, edit_for(name).rows = stored, None
    needed = {"A", "B", "magnitude_vector"} if config.get("use_dora") else {"A", "B"}
    for name, edit in edits.items():
        if edit.lora and edit.lora.parts.keys() != needed:
            raise adapter.mismatch_error(f"its tensors for {name} are not {' and '.join(sorted(needed))}")
        count = len(layout.weights[name]) if name in stacks else 1
        if edit.lora and (rank := edit.lora.parts["A"].shape[0] / count) != edit.lora.rank:
            raise adapter.mismatch_error(
                f"its matrices for {name} have rank {rank:g}, and its config says {edit.lora.rank}"
            )
    targeted = (*_targeted_weights(config, layout), *wrapped.values())
    if missing := [name for name in targeted if not edits.get(name, WeightEdit()).lora]:
        raise adapter.mismatch_error(f"it lacks the matrices for {missing[0]}")
    for name in sorted(stacks):
        edits.update(_split_over_experts(name, edits.pop(name), adapter, layout))
    return edits


def _weight_name(name: str, layout: ModelLayout) -> str:
    """Returns a weight's name in the loaded model.

    An adapter from an older transformers has names that are now only on disk.
    """
    known = name if name in layout.weights else layout.loaded_name(name) or name
    if any(each in layout.stored_name for each in layout.tied_with(known)):
        return known
    if name in layout.stored:
        return name
    raise NotStreamableError(f"the base's files have no tensor that is {name}")


def _wrapped_parameters(config: dict[str, Any], layout: ModelLayout) -> dict[str, str]:
    """Maps the module of each adapter that `target_parameters` asks for to its parameter.

    PEFT wraps a module once for each, in their order, so the first is the deepest `base_layer`.
    """
    wrapped: dict[str, str] = {}
    targets = config.get("target_parameters") or []
    for name, module in layout.modules.items() if targets else ():
        own = [f"{name}.{each}" for each, _ in module.named_parameters(recurse=False)]
        chosen = [each for each in own if any(f".{each}".endswith(f".{target}") for target in targets)]
        wrapped |= {name + ".base_layer" * depth: each for depth, each in enumerate(reversed(chosen))}
    return wrapped


def _split_over_experts(
    name: str, edit: WeightEdit, adapter: SavedAdapter, layout: ModelLayout
) -> dict[str, WeightEdit]:
    """Turns the edit of a stack of experts into one for each of its stored tensors."""
    lora, parts = edit.lora, layout.expert_parts(name)
    if lora is None or edit.replacement or not parts:
        raise NotStreamableError(f"{name} is not stored as a plain stack of experts, nor one by one")
    count, *sizes = layout.weights[name].shape
    outputs, inputs = sizes[::-1] if getattr(layout.module_of(name), "is_transposed", False) else sizes
    a, b = lora.parts["A"].shape, lora.parts["B"].shape
    if (a, b) != ((count * lora.rank, inputs), (outputs, count * lora.rank)):
        raise adapter.mismatch_error(f"its matrices for {name} are {b} and {a}, and that weight is {(count, *sizes)}")
    return {stored: WeightEdit(lora=replace(lora, experts=part)) for stored, part in parts.items()}


def _targeted_weights(config: dict[str, Any], layout: ModelLayout) -> list[str]:
    """Lists the weights on which PEFT would expect an adapter. With `layers_to_transform`, none is certain."""

    def is_named(module: str, key: str) -> bool:
        named = config.get(key) or []
        if isinstance(named, str):
            return re.fullmatch(named, module) is not None
        return any(module == name or module.endswith(f".{name}") for name in named)

    layers = (name for name, module in layout.modules.items() if isinstance(module, nn.Linear | nn.Embedding | Conv1D))
    chosen = [name for name in layers if is_named(name, "target_modules") and not is_named(name, "exclude_modules")]
    is_certain = config.get("layers_to_transform") is None
    return [f"{name}.weight" for name in chosen if is_certain and not _is_saved_module(config, f"{name}.")]


def _setting(config: dict[str, Any], usual: str, patterns: str, module: str) -> Any:
    own = (value for key, value in (config.get(patterns) or {}).items() if re.fullmatch(rf"(.*\.)?({key})", module))
    return next(own, config.get(usual, 8))


def _scale(config: dict[str, Any], module: str) -> float:
    rank, alpha = _setting(config, "r", "rank_pattern", module), _setting(config, "lora_alpha", "alpha_pattern", module)
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _token_indices(config: dict[str, Any], module: str) -> list[int]:
    indices = config.get("trainable_token_indices") or []
    return (
        next((rows for key, rows in indices.items() if module.endswith(key)), [])
        if isinstance(indices, dict)
        else indices
    )


def _is_saved_module(config: dict[str, Any], key: str) -> bool:
    """Says whether the key is in `modules_to_save`. PEFT trains a copy of those, so a tied weight does not follow."""
    is_inside = any(f"{module}." in key for module in config.get("modules_to_save") or ())
    return is_inside and ".original_module." not in key
