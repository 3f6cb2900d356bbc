"""A model's stored tensors, in the names and layouts that llama.cpp computes with."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import gguf
import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ftswift.export.gguf_architecture import GgufArchitecture
from ftswift.models.weight_files import StoredTensor, StoredWeights
from ftswift.utils.errors import InputError

ONE_EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.(\w+\.weight)")
GEMMA_27B_LAYERS = 62


class LazyTensor(NamedTuple):
    """A tensor's shape, and the function that reads it."""

    shape: tuple[int, ...]
    read: Callable[[], Tensor]


def list_gguf_tensors(folder: Path, architecture: GgufArchitecture) -> dict[str, LazyTensor]:
    """Returns the tensors of the model in `folder` by their GGUF names, without reading them."""
    stored = StoredWeights.from_model_folder(folder) or StoredWeights.from_files(
        sorted(folder.glob("pytorch_model*.bin"))
    )
    names = gguf.get_tensor_name_map(architecture.family, architecture.config.num_hidden_layers)
    tensors = {}
    for name, tensor in _with_stacked_experts(stored, architecture):
        if architecture.has_vision:
            if "language_model." not in name and name != "lm_head.weight":
                continue
            name = name.replace("language_model.", "")
        if not name.endswith(".inv_freq"):
            if (gguf_name := names.get_name(name, (".weight", ".bias"))) is None:
                raise InputError(f"GGUF has no place for {name} of {folder}. Export without --to_gguf.")
            tensors[gguf_name] = tensor
    if architecture.rope["rope_type"] == "llama3":
        tensors["rope_freqs.weight"] = LazyTensor((architecture.head_size // 2,), partial(_rope_factors, architecture))
    return tensors


def _with_stacked_experts(stored: StoredWeights, architecture: GgufArchitecture) -> Iterator[tuple[str, LazyTensor]]:
    """Yields each tensor. Experts, stored one by one or fused, give an (experts, outputs, inputs) per projection."""
    experts: dict[str, dict[int, StoredTensor]] = defaultdict(dict)
    for name, each in stored.items():
        if match := ONE_EXPERT.fullmatch(name):
            experts[f"{match[1]}.{match[3]}"][int(match[2])] = each
        elif name.endswith(".experts.gate_up_proj"):
            count, outputs, inputs = each.shape
            for half, projection in enumerate(("gate_proj.weight", "up_proj.weight")):
                tensor = LazyTensor((count, outputs // 2, inputs), partial(_read_half, each, half))
                yield name.replace("gate_up_proj", projection), tensor
        elif name.endswith(".experts.down_proj"):
            yield f"{name}.weight", LazyTensor(each.shape, each.read)
        else:
            yield name, LazyTensor(each.shape, partial(_read, each, architecture))
    for name, by_index in experts.items():
        parts = [by_index[index] for index in sorted(by_index)]
        yield name, LazyTensor((len(parts), *parts[0].shape), partial(_read_stacked, parts))


def _read_half(fused: StoredTensor, half: int) -> Tensor:
    return fused.read().chunk(2, dim=1)[half]


def _read_stacked(parts: Sequence[StoredTensor]) -> Tensor:
    return torch.stack([part.read() for part in parts])


def _read(stored: StoredTensor, architecture: GgufArchitecture) -> Tensor:
    weight, module, config = stored.read(), stored.name.split(".")[-2], architecture.config
    if architecture.family == gguf.MODEL_ARCH.LLAMA and module in ("q_proj", "k_proj"):
        # transformers rotates a head's two halves together, and llama.cpp's Llama its neighbouring pairs.
        return weight.unflatten(0, (-1, 2, architecture.head_size // 2)).transpose(1, 2).flatten(0, 2)
    if architecture.is_gemma and module.endswith("norm"):
        weight = weight.float() + 1  # Gemma stores a norm's scale less one
    if architecture.is_gemma and module == "q_norm":
        # llama.cpp derives the attention scale from the model's size, so the queries make up any difference.
        is_27b = config.num_hidden_layers == GEMMA_27B_LAYERS
        assumed = config.hidden_size // config.num_attention_heads if is_27b else architecture.head_size
        return weight * (assumed / config.query_pre_attn_scalar) ** 0.5
    return weight


def _rope_factors(architecture: GgufArchitecture) -> Tensor:
    """Returns each rotary pair's unscaled frequency over Llama 3's scaled one, which llama.cpp calls `rope_freqs`."""
    scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](architecture.config)
    exponents = torch.arange(0, architecture.head_size, 2) / architecture.head_size
    return architecture.rope["rope_theta"] ** -exponents / scaled
