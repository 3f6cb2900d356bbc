"""Converting a Llama or Qwen model to one GGUF file, a tensor at a time."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from ftswift.export.gguf_tokenizer import GgufTokenizer
from ftswift.export.serving_settings import ServingSettings
from ftswift.models.weight_files import StoredTensor, StoredWeights
from ftswift.utils.errors import FtswiftError, InputError

FAMILIES = {"llama": "LLAMA", "qwen2": "QWEN2", "qwen3": "QWEN3"}
FILE_TYPES = {"f32": "ALL_F32", "f16": "MOSTLY_F16", "q8_0": "MOSTLY_Q8_0"}
ROPE_TYPES = ("default", "linear", "yarn", "llama3")
Q8_BLOCK, BLOCK_VALUES = 32, 2**22


class GgufConversion:
    """The conversion of one model to GGUF. The constructor refuses a model that cannot be converted."""

    def __init__(self, serving: ServingSettings) -> None:
        self._config = config = serving.config
        if config.model_type not in FAMILIES:
            raise InputError(
                f"--to_gguf converts {', '.join(FAMILIES)} models, and this is {config.model_type}. "
                "Export without it, and use llama.cpp's own converter."
            )
        self._rope = dict(config.rope_parameters)
        unsupported = {
            f"{self._rope.get('rope_type')} position scaling": self._rope.get("rope_type") not in ROPE_TYPES,
            "sliding-window layers": "sliding_attention" in (getattr(config, "layer_types", None) or ()),
            f"the activation {config.hidden_act}": config.hidden_act != "silu",
        }
        if feature := next((name for name, present in unsupported.items() if present), None):
            raise InputError(f"--to_gguf cannot express {feature}. Export without it.")
        self._head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        self._tokenizer = GgufTokenizer.from_settings(serving)

    def write(self, model: Path, path: Path, title: str, kind: str) -> None:
        """Writes the weights in the folder `model` to the GGUF file `path`, with matrices of type `kind`."""
        family = gguf.MODEL_ARCH[FAMILIES[self._config.model_type]]
        tensors = self._tensors(model, family)
        writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[family])
        try:
            writer.add_name(title)
            rows = tensors["token_embd.weight"][0][0]
            writer.add_file_type(gguf.LlamaFileType[FILE_TYPES[kind]])
            self._write_hyperparameters(writer, rows)
            self._tokenizer.write(writer, rows)
            for name, (shape, _) in tensors.items():
                block, size = gguf.GGML_QUANT_SIZES[_tensor_type(shape, kind)]
                byte_shape = (*shape[:-1], shape[-1] // block * size)
                writer.add_tensor_info(
                    name, byte_shape, np.dtype("u1"), int(np.prod(byte_shape)), _tensor_type(shape, kind)
                )
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for name, (shape, read) in tqdm(tensors.items(), desc="GGUF", disable=None, leave=False):
                writer.write_tensor_data(_quantize(name, read(), _tensor_type(shape, kind)))
        finally:
            writer.close()

    def _tensors(self, model: Path, family: Any) -> dict[str, tuple[tuple[int, ...], Callable[[], Tensor]]]:
        stored = StoredWeights.from_model_folder(model) or StoredWeights.from_files(
            sorted(model.glob("pytorch_model*.bin"))
        )
        names = gguf.get_tensor_name_map(family, self._config.num_hidden_layers)
        tensors: dict[str, tuple[tuple[int, ...], Callable[[], Tensor]]] = {}
        for each in stored.values():
            if not each.name.endswith(".inv_freq"):
                if (name := names.get_name(each.name, (".weight", ".bias"))) is None:
                    raise InputError(f"GGUF has no place for {each.name} of {model}. Export without --to_gguf.")
                tensors[name] = each.shape, partial(self._read, each)
        if self._rope["rope_type"] == "llama3":
            tensors["rope_freqs.weight"] = (self._head_size // 2,), self._llama3_rope_factors
        return tensors

    def _read(self, stored: StoredTensor) -> Tensor:
        weight = stored.read()
        if self._config.model_type == "llama" and stored.name.split(".")[-2] in ("q_proj", "k_proj"):
            # transformers rotates a head's two halves together, and llama.cpp's Llama its neighbouring pairs.
            return weight.unflatten(0, (-1, 2, self._head_size // 2)).transpose(1, 2).flatten(0, 2)
        return weight

    def _write_hyperparameters(self, writer: Any, vocabulary: int) -> None:
        config, rope = self._config, self._rope
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        writer.add_vocab_size(vocabulary)
        writer.add_context_length(config.max_position_embeddings)
        writer.add_block_count(config.num_hidden_layers)
        writer.add_embedding_length(config.hidden_size)
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count(config.num_attention_heads)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_key_length(self._head_size)
        writer.add_value_length(self._head_size)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_rope_dimension_count(self._head_size)
        writer.add_rope_freq_base(float(rope["rope_theta"]))
        if rope["rope_type"] in ("linear", "yarn"):
            writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
            writer.add_rope_scaling_factor(float(rope["factor"]))
        if rope["rope_type"] == "yarn":
            writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])

    def _llama3_rope_factors(self) -> Tensor:
        """Returns each rotary pair's unscaled frequency over its scaled one, which llama.cpp calls `rope_freqs`."""
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](self._config)
        return self._rope["rope_theta"] ** -(torch.arange(0, self._head_size, 2) / self._head_size) / scaled


def _tensor_type(shape: tuple[int, ...], kind: str) -> Any:
    kinds = gguf.GGMLQuantizationType
    if len(shape) == 1 or kind == "f32":
        return kinds.F32
    return kinds.Q8_0 if kind == "q8_0" and shape[-1] % Q8_BLOCK == 0 else kinds.F16


def _quantize(name: str, weight: Tensor, kind: Any) -> np.ndarray:
    blocks = weight.split(max(BLOCK_VALUES // weight.shape[-1], 1)) if weight.ndim > 1 else [weight]
    if kind == gguf.GGMLQuantizationType.F16 and any(block.half().isinf().any() for block in blocks):
        raise FtswiftError(f"{name} has values that f16 cannot hold; use --to_gguf f32 or q8_0.")
    return np.concatenate([gguf.quantize(block.float().numpy(), kind) for block in blocks])
