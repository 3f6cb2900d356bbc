"""Finds the layers that can be fused, and provides the forward passes that replace theirs during a micro-batch."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn

from ftswift.fast.attention import attention_params
from ftswift.fast.autograd_functions import Executor, fused_attention, fused_linear, fused_mlp
from ftswift.fast.kernels.eager import Norm
from ftswift.fast.weights import Block, LinearParts, is_hooked, linear_parts

# An explicit list, because a similar layer may differ only on long rows, which the self-check does not see.
FUSABLE_ARCHITECTURES = ("Llama", "Mistral", "Qwen2", "Qwen3")

Forward = Callable[..., Tensor]


@dataclass(frozen=True, kw_only=True)
class Fusion:
    """How a model's layers are fused for one pass."""

    executor: Executor
    decoder_layers: bool
    """Whether to fuse entire decoder layers, and not only single LoRA layers."""
    last_slots: Tensor | None = None
    """The only positions at which the last layer's output is needed."""
    dropout_seed: int | None = None
    """One seed for every dropout mask, for the self-check."""


def fused_forwards(module: nn.Module, fusion: Fusion) -> dict[nn.Module, Forward]:
    """Maps each fusable decoder layer, and each plain LoRA layer outside those, to its fused forward pass.

    With a compiler, the MLPs and norms of other layers are mapped to compiled ones.
    """
    if fusion.decoder_layers and is_fusable(module):
        return {module: partial(_decoder_layer_forward, module, fusion)}
    if fusion.executor.compiler and is_compilable(module):
        return {module: fusion.executor.compiler.compiled_forward(module)}
    if isinstance(module, lora.LoraLayer):
        is_plain = "forward" not in vars(module) and linear_parts(module)
        return {module: partial(_lora_layer_forward, module, fusion)} if is_plain else {}
    children = [child for child in module._modules.values() if child is not None]
    return {layer: forward for child in children for layer, forward in fused_forwards(child, fusion).items()}


@contextmanager
def patched_forwards(forwards: Mapping[nn.Module, Forward]) -> Iterator[None]:
    """Replaces the modules' forward methods within the block."""
    previous = {module: vars(module)["forward"] for module in forwards if "forward" in vars(module)}  # accelerate's
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module in forwards:
            del vars(module)["forward"]
        for module, forward in previous.items():
            vars(module)["forward"] = forward


def is_fusable(layer: Any) -> bool:
    """Tells whether this is a stock Llama-style decoder layer, with plain LoRA adapters or none, and no hooks."""
    architecture = _unsharded_class(layer).__name__.removesuffix("DecoderLayer")
    if (
        architecture not in FUSABLE_ARCHITECTURES
        or not _is_stock(layer, f"{architecture}DecoderLayer")
        or "forward" in vars(layer)
    ):
        return False
    attention, mlp = layer.self_attn, layer.mlp
    if not (_is_stock(attention, f"{architecture}Attention") and _is_stock(mlp, f"{architecture}MLP")):
        return False
    linears, norms = _linears(layer), _norms(layer)
    return (
        mlp.config.hidden_act == "silu"
        and not attention.attention_dropout
        and all(_is_stock(norm, f"{architecture}RMSNorm") for norm in norms)
        and not any(map(is_hooked, (attention, mlp, mlp.act_fn, *norms, *linears)))
        and all(map(linear_parts, linears))
    )


def is_compilable(module: nn.Module) -> bool:
    """Tells whether this is one of transformers' MLPs or RMS norms, neither sharded, quantized nor hooked."""
    name = type(module).__name__
    if not (name.endswith(("MLP", "RMSNorm")) and _is_stock(module, name)) or "_is_fsdp_managed_module" in vars(module):
        return False
    return not any(is_hooked(submodule) or "compute_dtype" in vars(submodule) for submodule in module.modules())


def runs_fused(layer: nn.Module, dtype: torch.dtype, device: torch.device) -> bool:
    """Tells whether a decoder layer runs fused on inputs of this dtype, under the current autocast."""
    return is_fusable(layer) and _matmul_dtype(_all_parts(_linears(layer)), dtype, device) is not None


def run_lm_head(head: nn.Module, executor: Executor, rows: Tensor) -> Tensor:
    """Computes the logits of (rows, hidden size) states, with the fused linear layer where possible.

    An LM head that trains under autocast runs unfused, since autocast then casts its weight once for all chunks.
    """
    parts = linear_parts(head) if type(head) is nn.Linear else None
    dtype = parts and _matmul_dtype([parts], rows.dtype, rows.device)
    if parts is None or not dtype or (parts.weight.requires_grad and parts.weight.dtype != dtype):
        return head(rows)
    return fused_linear(Executor(executor.kernels), Block([parts], (), dtype, [None]), rows)


def draw_seeds(count: int, device: torch.device) -> Tensor:
    """Draws dropout seeds from torch's generator, so that gradient checkpointing and a resume get the same masks."""
    return torch.randint(-(2**31), 2**31 - 1, (count,), dtype=torch.int32, device=device)


def _lora_layer_forward(layer: Any, fusion: Fusion, inputs: Tensor) -> Tensor:
    parts = _all_parts([layer])
    if (dtype := _matmul_dtype(parts, inputs.dtype, inputs.device)) is None:
        return type(layer).forward(layer, inputs)
    block = Block(parts, (), dtype, _seeds(parts, inputs.device, fusion))
    output = fused_linear(fusion.executor, block, inputs.reshape(-1, inputs.shape[-1]))
    # A 4-bit layer returns its input's dtype, even under autocast.
    return output.view(*inputs.shape[:-1], output.shape[1]).to(inputs.dtype if parts[0].compute_dtype else dtype)


def _decoder_layer_forward(layer: Any, fusion: Fusion, hidden_states: Tensor, **kwargs: Any) -> Tensor:
    """Reads the parameters only now, because FSDP swaps the unsharded ones in for the length of this call."""
    parts, attention = _all_parts(_linears(layer)), layer.self_attn
    if (dtype := _matmul_dtype(parts, hidden_states.dtype, hidden_states.device)) is None:
        return type(layer).forward(layer, hidden_states, **kwargs)
    x, call, (cos, sin) = hidden_states.squeeze(0), kwargs["ftswift_packed"], kwargs["position_embeddings"]
    mlp_norm, *norms = (Norm(norm.weight, norm.variance_epsilon, norm.weight.requires_grad) for norm in _norms(layer))
    seeds = _seeds(parts, x.device, fusion)
    params = attention_params(call, kwargs["attention_mask"], scale=attention.scaling)
    block = Block(parts[:3], norms, dtype, seeds[:3])
    attention_output = fused_attention(fusion.executor, block, call, params, x, cos[0], sin[0])
    block = Block(parts[3:], [mlp_norm], dtype, seeds[3:])
    if fusion.last_slots is None or attention.layer_idx < attention.config.num_hidden_layers - 1:
        # FSDP warns about a layer that returns a view, so reshape the way that matmul does.
        return torch.ops.aten._unsafe_view(fused_mlp(fusion.executor, block, x, attention_output), hidden_states.shape)
    slots = fusion.last_slots.to(x.device)
    output = fused_mlp(fusion.executor, block, x.index_select(0, slots), attention_output.index_select(0, slots))
    return torch.zeros_like(hidden_states).index_copy(1, slots, output.unsqueeze(0))


def _matmul_dtype(linears: Sequence[LinearParts], dtype: torch.dtype, device: torch.device) -> torch.dtype | None:
    """Returns None where the model's layers mix precisions, as fp32 adapters on a bf16 base do without autocast."""
    if torch.is_autocast_enabled(device.type):
        return torch.get_autocast_dtype(device.type)
    return dtype if all(parts.computes_in(dtype) for parts in linears) else None


def _seeds(linears: Sequence[LinearParts], device: torch.device, fusion: Fusion) -> Sequence[Tensor | None]:
    if not any(parts.dropout for parts in linears):
        return [None] * len(linears)
    if fusion.dropout_seed is None:
        return draw_seeds(len(linears), device).unbind()
    return torch.full((len(linears),), fusion.dropout_seed, dtype=torch.int32, device=device).unbind()


def _all_parts(layers: Sequence[nn.Module]) -> list[LinearParts]:
    parts = [layer_parts for layer in layers if (layer_parts := linear_parts(layer))]
    if len(parts) < len(layers):
        raise RuntimeError("A fused layer was hooked or its adapter changed during a pass; use --fast_path false.")
    return parts


def _linears(layer: Any) -> list[nn.Module]:
    attention, mlp = layer.self_attn._modules, layer.mlp._modules
    return [attention[f"{name}_proj"] for name in "qkvo"] + [mlp[f"{name}_proj"] for name in ("gate", "up", "down")]


def _norms(layer: Any) -> list[Any]:
    attention = layer.self_attn._modules
    head_norms = [attention[name] for name in ("q_norm", "k_norm") if name in attention]
    return [layer.post_attention_layernorm, layer.input_layernorm, *head_norms]


def _is_stock(module: nn.Module, name: str) -> bool:
    return _unsharded_class(module).__name__ == name and _unsharded_class(module).__module__.startswith(
        "transformers.models."
    )


def _unsharded_class(module: nn.Module) -> type:
    """Looks past the subclass that FSDP2 makes of a layer, which leaves the forward pass unchanged."""
    cls = type(module)
    return cls.__bases__[-1] if cls.__name__ == f"FSDP{cls.__bases__[-1].__name__}" else cls
