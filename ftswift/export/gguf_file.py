"""Writing a model as one GGUF file, a tensor at a time."""

from pathlib import Path
from typing import Any

import gguf
import numpy as np
from torch import Tensor
from tqdm import tqdm

from ftswift.export.gguf_architecture import GgufArchitecture
from ftswift.export.gguf_tensors import list_gguf_tensors
from ftswift.export.gguf_tokenizer import GgufTokenizer
from ftswift.export.serving_settings import ServingSettings
from ftswift.utils.errors import FtswiftError

FILE_TYPES = {"f32": "ALL_F32", "f16": "MOSTLY_F16", "bf16": "MOSTLY_BF16", "q8_0": "MOSTLY_Q8_0"}
Q8_BLOCK, BLOCK_VALUES = 32, 2**22


class GgufConversion:
    """The conversion of one model to GGUF. The constructor refuses a model that cannot be converted."""

    def __init__(self, serving: ServingSettings) -> None:
        self._architecture = GgufArchitecture(serving.config)
        self._tokenizer = GgufTokenizer.from_settings(serving)

    def write(self, model: Path, path: Path, title: str, kind: str) -> None:
        """Writes the weights in the folder `model` to the GGUF file `path`, with matrices of type `kind`."""
        tensors = list_gguf_tensors(model, self._architecture)
        types = {name: _tensor_type(name, tensor.shape, kind) for name, tensor in tensors.items()}
        writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[self._architecture.family])
        try:
            writer.add_name(title)
            rows = tensors["token_embd.weight"].shape[0]
            writer.add_file_type(gguf.LlamaFileType[FILE_TYPES[kind]])
            writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
            writer.add_vocab_size(rows)
            self._architecture.write(writer)
            self._tokenizer.write(writer, rows)
            for name, (shape, _) in tensors.items():
                byte_shape = gguf.quant_shape_to_byte_shape(shape, types[name])
                writer.add_tensor_info(name, byte_shape, np.dtype("u1"), int(np.prod(byte_shape)), types[name])
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for name, tensor in tqdm(tensors.items(), desc="GGUF", disable=None, leave=False):
                writer.write_tensor_data(_quantize(name, tensor.read(), types[name]))
        finally:
            writer.close()


def _tensor_type(name: str, shape: tuple[int, ...], kind: str) -> Any:
    if len(shape) == 1 or "ffn_gate_inp" in name:  # rounding a router would change which experts it picks
        return gguf.GGMLQuantizationType.F32
    return gguf.GGMLQuantizationType["F16" if kind == "q8_0" and shape[-1] % Q8_BLOCK else kind.upper()]


def _quantize(name: str, weight: Tensor, kind: Any) -> np.ndarray:
    blocks = weight.flatten(0, -2).split(max(BLOCK_VALUES // weight.shape[-1], 1)) if weight.ndim > 1 else [weight]
    if kind == gguf.GGMLQuantizationType.F16 and any(block.half().isinf().any() for block in blocks):
        raise FtswiftError(f"{name} has values that f16 cannot hold; use --to_gguf bf16.")
    return np.concatenate([gguf.quantize(block.float().numpy(), kind) for block in blocks])
