"""Quantizes a base model to 4 or 8 bits with bitsandbytes."""

import logging
import os
import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from transformers import BitsAndBytesConfig

from ftswift.arguments.model import QuantizationOptions
from ftswift.utils import compat

HUB_KERNEL = "kernels-community/quantization-bitsandbytes"


def import_bitsandbytes() -> None:
    """Imports bitsandbytes, if it is installed, with its hub kernel off. Call this before PEFT imports it.

    On some CPUs its import would fetch and run code from Hugging Face, whichever hub the user chose.
    """
    if "bitsandbytes" in sys.modules or "LOCAL_KERNELS" in os.environ or find_spec("bitsandbytes") is None:
        return
    os.environ["LOCAL_KERNELS"] = f"{HUB_KERNEL}={os.devnull}"
    # It would warn that the kernel, which was hidden on purpose, is missing.
    bnb_logger = logging.getLogger("bitsandbytes.backends.cpu.ops")
    try:
        with compat.override_attr(bnb_logger, "disabled", True):
            import_module("bitsandbytes")
    finally:
        del os.environ["LOCAL_KERNELS"]


def build_bnb_config(
    options: QuantizationOptions, compute_dtype: torch.dtype, storage: torch.dtype | None = None
) -> Any:
    """Returns the `BitsAndBytesConfig` for these options. `storage` is the dtype that 4-bit weights are packed in."""
    if options.quantization_bit == 8:
        return BitsAndBytesConfig(load_in_8bit=True)
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=options.bnb_4bit_quant_type,
        bnb_4bit_compute_dtype=compute_dtype,
        bnb_4bit_quant_storage=storage,
        bnb_4bit_use_double_quant=options.bnb_4bit_use_double_quant,
    )


def disable_cpu_weight_repacking(model: nn.Module) -> None:
    """Keeps 4-bit layers trainable on the CPUs where a pass without gradients would repack them for a bf16 inference
    kernel.
    """
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            vars(module)["support_avx512bf16_for_cpu"] = False


def quantize_dequantize(weight: Tensor, options: QuantizationOptions) -> Tensor:
    """Returns the values that a quantized layer computes with. `weight` is (outputs, inputs), as the run loaded it."""
    import_bitsandbytes()
    from bitsandbytes import functional

    if options.quantization_bit == 8:
        codes, scales, _ = functional.int8_vectorwise_quant(weight.contiguous().half())
        return functional.int8_vectorwise_dequant(codes, scales)
    packed, state = functional.quantize_4bit(
        weight.contiguous(),
        compress_statistics=options.bnb_4bit_use_double_quant,
        quant_type=options.bnb_4bit_quant_type,
    )
    return functional.dequantize_4bit(packed, state).reshape(weight.shape)
