"""Forward passes of our own for one model's layers, for the length of a micro-batch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ftswift.fast.attention import attend
from ftswift.fast.lora import is_frozen_linear, is_hooked, is_plain_lora, lora_forward, project
from ftswift.fast.stages import Rotary, gated, rms_normed, unchanged

# By name, because the self-check cannot see what a similar layer does only on long rows.
LLAMA_KINDS = ("Llama", "Mistral", "Qwen2", "Qwen3")


@contextmanager
def fused(model: nn.Module, *, whole_layers: bool, last_slots: Tensor | None = None) -> Iterator[None]:
    """`last_slots` are the only positions at which the last layer's output is needed."""
    forwards = dict(_forwards(model, whole_layers, last_slots))
    for module, forward in forwards.items():
        module.forward = forward
    try:
        yield
    finally:
        for module in forwards:
            del module.forward


def is_fusable(layer: Any) -> bool:
    """Llama's layer in fp32, in which nothing but plain adapters trains, and nothing is hooked."""
    kind = type(layer).__name__.removesuffix("DecoderLayer")
    if kind not in LLAMA_KINDS or not _is_stock(layer, f"{kind}DecoderLayer") or "forward" in vars(layer):
        return False
    attention, mlp, norms = layer.self_attn, layer.mlp, (layer.input_layernorm, layer.post_attention_layernorm)
    if not (_is_stock(attention, f"{kind}Attention") and _is_stock(mlp, f"{kind}MLP")):
        return False
    linears = [getattr(attention, f"{name}_proj") for name in "qkvo"] + [mlp.gate_proj, mlp.up_proj, mlp.down_proj]
    return (
        mlp.config.hidden_act == "silu"
        and all(_is_stock(norm, f"{kind}RMSNorm") and not norm.weight.requires_grad for norm in norms)
        and all(is_plain_lora(linear) or is_frozen_linear(linear) for linear in linears)
        and not any(map(is_hooked, (attention, mlp, mlp.act_fn, *norms, *linears)))
        and all(part.weight.dtype == torch.float32 for part in (*norms, *linears))
    )


def _is_stock(module: nn.Module, name: str) -> bool:
    return type(module).__name__ == name and type(module).__module__.startswith("transformers.models.")


def _forwards(module: Any, whole_layers: bool, slots: Tensor | None) -> Iterator[tuple[Any, Callable[..., Tensor]]]:
    if whole_layers and is_fusable(module):
        is_last = module.self_attn.layer_idx == module.self_attn.config.num_hidden_layers - 1
        yield module, partial(_decoder_layer, module, slots if is_last else None)
    elif is_plain_lora(module):
        yield module, partial(lora_forward, module)
    else:
        for child in module.children():
            yield from _forwards(child, whole_layers, slots)


def _decoder_layer(layer: Any, slots: Tensor | None, hidden_states: Tensor, **given: Any) -> Tensor:
    """Keeps the layer's input, attention's inputs and output, the MLP's input, and its gate and up."""
    if torch.is_autocast_enabled(hidden_states.device.type):
        return type(layer).forward(layer, hidden_states, **given)
    x, mlp = hidden_states.squeeze(0), layer.mlp
    attended = _attention(layer.self_attn, layer.input_layernorm, x, given)
    if slots is not None:
        slots = slots.to(x.device)
        x, attended = x.index_select(0, slots), attended.index_select(0, slots)
    x = project([layer.self_attn.o_proj], unchanged, attended)[0].add_(x)
    gate, up = project([mlp.gate_proj, mlp.up_proj], partial(rms_normed, layer.post_attention_layernorm), x)
    x = project([mlp.down_proj], gated, gate, up)[0].add_(x)
    if slots is not None:
        x = x.new_zeros(hidden_states.shape[1:]).index_copy(0, slots, x)
    return x.unsqueeze(0)


def _attention(attention: Any, norm: nn.Module, x: Tensor, given: dict[str, Any]) -> Tensor:
    projected = project([attention.q_proj, attention.k_proj, attention.v_proj], partial(rms_normed, norm), x)
    query, key, value = (each.view(1, len(x), -1, attention.head_dim) for each in projected)
    if hasattr(attention, "q_norm"):
        query, key = attention.q_norm(query), attention.k_norm(key)
    cos, sin = (table.unsqueeze(2) for table in given["position_embeddings"])
    output, _ = attend(
        attention,
        Rotary.apply(query, cos, sin).transpose(1, 2),
        Rotary.apply(key, cos, sin).transpose(1, 2),
        value.transpose(1, 2),
        given["attention_mask"],
        dropout=attention.attention_dropout if attention.training else 0.0,
        scaling=attention.scaling,
        ftswift_packed=given["ftswift_packed"],
    )
    return output.view(len(x), -1)
