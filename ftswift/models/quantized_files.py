"""Reads a base that is stored in MXFP4, FP8 or bitsandbytes' forms as plain tensors, one at a time."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ftswift.models.quantization import import_bitsandbytes
from ftswift.models.source import ModelSource
from ftswift.models.weight_files import StoredTensor, StoredWeights
from ftswift.utils.errors import InputError

MXFP4_BLOCK = 32
FP8_TYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
BNB_4BIT_STATE = re.compile(r"(.+)\.quant_state\.bitsandbytes__(nf4|fp4)")

_Found = Iterator[tuple[str, tuple[int, ...], Callable[[], Tensor], Sequence[str]]]
"""For each quantized tensor: its name, its shape, a function that dequantizes it, and its stored names."""


def dequantized_weights(source: ModelSource) -> StoredWeights:
    """Lists the model's tensors as an unquantized copy would store them. Reading a quantized one dequantizes it."""
    stored = StoredWeights.from_model_folder(source.folder)
    if not source.quant_method:
        return stored
    find = {"mxfp4": _find_mxfp4, "fp8": _find_fp8, "bitsandbytes": _find_bitsandbytes}[source.quant_method]
    try:
        found = list(find(stored, source.quantization_config))
    except (KeyError, ValueError) as error:
        raise InputError(
            f"{source.identity.name} is not in a form of {source.quant_method} that can be read: {error} is missing "
            "or does not fit. Download it again, or name the unquantized model."
        ) from error
    used = {part for *_, parts in found for part in parts}
    plain = StoredWeights({name: tensor for name, tensor in stored.items() if name not in used})
    dtype = plain.dominant_dtype()
    for name, shape, dequantize, parts in found:
        plain[name] = StoredTensor(name, shape, dtype, stored[parts[0]].file, dequantize=dequantize)
    return StoredWeights(sorted(plain.items()))


def _find_mxfp4(stored: StoredWeights, _: Mapping[str, Any]) -> _Found:
    """Stacks of shape (experts, outputs, blocks of inputs, 16 bytes) load as (experts, inputs, outputs)."""
    for key, blocks in stored.items():
        if key.endswith("_blocks"):
            name = key.removesuffix("_blocks")
            scales = stored[f"{name}_scales"]
            if len(blocks.shape) != 4 or blocks.shape != (*scales.shape, MXFP4_BLOCK // 2):
                raise ValueError(repr(key))
            experts, outputs, groups = scales.shape
            shape = (experts, groups * MXFP4_BLOCK, outputs)
            yield name, shape, partial(_dequantize_mxfp4, blocks, scales, shape), (key, scales.name)
        elif key.endswith("_scales") and f"{key.removesuffix('_scales')}_blocks" not in stored:
            raise ValueError(repr(key))


def _dequantize_mxfp4(blocks: StoredTensor, scales: StoredTensor, shape: tuple[int, ...]) -> Tensor:
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    values = torch.empty(shape, dtype=torch.bfloat16)  # which holds them exactly
    for expert, own_blocks, own_scales in zip(
        *(t.split(1) for t in (values, blocks.read(), scales.read())), strict=True
    ):
        expert.copy_(convert_moe_packed_tensors(own_blocks, own_scales, dtype=torch.bfloat16))
    return values


def _find_fp8(stored: StoredWeights, config: Mapping[str, Any]) -> _Found:
    for name, weight in stored.items():
        scales = stored.get(f"{name}_scale_inv") or stored.get(f"{name}_scale")
        if scales is None and weight.dtype not in FP8_TYPES:
            continue
        if scales is None or weight.dtype not in FP8_TYPES or len(weight.shape) < 2:
            raise ValueError(f"the scale of {name!r}")
        grid = (1, 1, *scales.shape)[-2:]
        block = weight.shape[-2:] if grid == (1, 1) else config.get("weight_block_size") or (1, weight.shape[-1])
        if grid != tuple(-(-size // step) for size, step in zip(weight.shape[-2:], block, strict=True)):
            raise ValueError(f"the scale of {name!r}")
        owner = name.removesuffix(".weight")
        for_inputs = [f"{owner}.activation_scale", f"{owner}.input_scale", f"{name}_activation_scale"]
        yield name, weight.shape, partial(_dequantize_fp8, weight, scales, block), (name, scales.name, *for_inputs)


def _dequantize_fp8(weight: StoredTensor, scales: StoredTensor, block: Sequence[int]) -> Tensor:
    """transformers refuses or misreads a matrix whose last block is partial, and DeepSeek-V3 has one in each layer."""
    values, factors = weight.read().float(), torch.atleast_2d(scales.read().float())
    if scales.dtype == torch.uint8:  # exponents
        factors = (factors - 127).exp2()
    rows, columns = (torch.arange(size) // step for size, step in zip(values.shape[-2:], block, strict=True))
    return values.mul_(factors[..., columns][..., rows, :])


def _find_bitsandbytes(stored: StoredWeights, _: Mapping[str, Any]) -> _Found:
    for key, tensor in stored.items():
        if match := BNB_4BIT_STATE.fullmatch(key):
            name, shape = match[1], tuple(json.loads(bytes(tensor.read().tolist()))["shape"])
            scales = [f"{name}.{each}" for each in ("absmax", "quant_map", "nested_absmax", "nested_quant_map")]
            state = [stored[each] for each in (key, *scales[: 4 if scales[2] in stored else 2])]
            yield name, shape, partial(_dequantize_4bit, stored[name], state), (name, key, *scales)
        elif key.endswith(".SCB"):
            weight = stored[f"{key.removesuffix('.SCB')}.weight"]
            parts = (weight.name, key, f"{weight.name}_format")
            yield weight.name, weight.shape, partial(_dequantize_8bit, weight, tensor), parts


def _dequantize_4bit(packed: StoredTensor, parts: Sequence[StoredTensor]) -> Tensor:
    import_bitsandbytes()
    from bitsandbytes import functional

    state = functional.QuantState.from_dict({part.name: part.read() for part in parts}, torch.device("cpu"))
    return functional.dequantize_4bit(packed.read(), state).reshape(state.shape)


def _dequantize_8bit(codes: StoredTensor, row_maxima: StoredTensor) -> Tensor:
    return codes.read().float() * row_maxima.read().float()[:, None] / 127
