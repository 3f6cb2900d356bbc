"""Holding a base model in 4 or 8 bits, with bitsandbytes."""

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
    """Before PEFT does, if it is installed. On some CPUs its import would fetch and run code from Hugging Face."""
    if "bitsandbytes" in sys.modules or "LOCAL_KERNELS" in os.environ or find_spec("bitsandbytes") is None:
        return
    os.environ["LOCAL_KERNELS"] = f"{HUB_KERNEL}={os.devnull}"
    # It would warn that the kernel, which was hidden on purpose, is missing.
    its_log = logging.getLogger("bitsandbytes.backends.cpu.ops")
    try:
        with compat.override_attr(its_log, "disabled", True):
            import_module("bitsandbytes")
    finally:
        del os.environ["LOCAL_KERNELS"]


def loading_config(options: QuantizationOptions, products: torch.dtype) -> Any:
    if options.quantization_bit == 8:
        return BitsAndBytesConfig(load_in_8bit=True)
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=options.bnb_4bit_quant_type,
        bnb_4bit_compute_dtype=products,
        bnb_4bit_use_double_quant=options.bnb_4bit_use_double_quant,
    )


def disable_cpu_weight_repacking(model: nn.Module) -> None:
    """On some CPUs, the first pass without gradients repacks a 4-bit layer for good, for a bf16 inference kernel."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            vars(module)["support_avx512bf16_for_cpu"] = False


def quantize_dequantize(weight: Tensor, options: QuantizationOptions) -> Tensor:
    """The values that a quantized layer computes with. `weight` is (outputs, inputs), as the run loaded it."""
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
