"""Estimating a run's peak memory on one device, in bytes, by what takes it."""

from typing import Any

import psutil
from torch import nn
from transformers.pytorch_utils import Conv1D

from ftswift.arguments.train import TrainArguments
from ftswift.fast.budget import ActivationBytes
from ftswift.fast.gradient_checkpointing import Recomputation
from ftswift.fast.path import TunedPath
from ftswift.fast.tuned_model import max_logits_per_chunk
from ftswift.models import introspection
from ftswift.run.dry_run.workload import Workload
from ftswift_backends.base import Backend

# What an allocator holds beyond the live activations, and the libraries' own buffers, as measured on a CPU.
ALLOCATOR_FACTOR = 1.3
LIBRARY_BYTES = 150 * 2**20
CHUNKS_ALIVE = 3


def estimate_static_memory(
    model: Any, args: TrainArguments, *, shards: int, state_bytes_per_parameter: float
) -> dict[str, int]:
    """Estimates what stays from step to step: weights, gradients and optimizer state, taken to be AdamW's."""
    stored = getattr(model.config, "quantization_config", None) or {}
    bits = stored.get("bits", 4 if stored.get("load_in_4bit") else 8) if stored else args.quantization_bit
    head = model.get_output_embeddings()
    linears = [each.weight for each in model.modules() if isinstance(each, nn.Linear | Conv1D) and each is not head]
    quantized = {id(weight) for weight in linears if bits and not weight.requires_grad}
    weights = sum(
        weight.numel() * (bits / 8 if id(weight) in quantized else weight.element_size())
        for weight in model.parameters()
    )
    trainable = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    return {
        "weights": int(weights / shards),
        "gradients and optimizer": int(trainable * state_bytes_per_parameter),
    }


def estimate_sampler_cache(model: Any, tokens: int, bytes_per_value: int) -> int:
    """Estimates the keys and values that sampling holds for this many tokens, as if every layer had full attention."""
    config = introspection.unwrap_peft(model).config.get_text_config()
    if not (heads := getattr(config, "num_attention_heads", None)):  # a recurrent model's state does not grow
        return 0
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    width = head_size * (getattr(config, "num_key_value_heads", None) or heads)
    return 2 * config.num_hidden_layers * width * tokens * bytes_per_value


def estimate_step_memory(
    model: Any, path: TunedPath | None, workload: Workload, backend: Backend, *, recomputes: bool | None
) -> dict[str, int]:
    """Estimates what a step adds. Call it under the run's autocast."""
    all_logits = path is None or path.tuned_model.optimizations.single_head_call
    if path is None:
        plain = ActivationBytes.estimate(model, backend.device, fused=False, all_logits=True)
        activations = max(workload.passes) * plain.per_token(Recomputation(plain.layers if recomputes else 0))
    else:
        activations = max(
            tokens * path.activations.per_token(path.recomputation_for(tokens)) for tokens in workload.passes
        )
    labels = max(workload.passes) * workload.labels // workload.computed_tokens
    label_logits = labels * introspection.embedding_shape(model)[0]
    logits = 0 if all_logits else min(max_logits_per_chunk(backend.device), label_logits)
    process = psutil.Process().memory_info().rss if backend.device.type == "cpu" else 0
    return {
        "activations": int(ALLOCATOR_FACTOR * activations) + 4 * CHUNKS_ALIVE * logits,
        "libraries": process + LIBRARY_BYTES,
    }
