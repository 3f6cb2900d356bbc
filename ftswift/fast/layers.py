"""Which of a model's layers can be fused, and the forward passes that stand in for theirs during a micro-batch."""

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

# By name, because the self-check cannot see what a similar layer does only on long rows.
LLAMA_KINDS = ("Llama", "Mistral", "Qwen2", "Qwen3")

Forward = Callable[..., Tensor]


@dataclass(frozen=True, kw_only=True)
class Fusion:
    executor: Executor
    whole_layers: bool
    last_slots: Tensor | None = None
    """The only positions at which the last layer's output is needed."""
    dropout_seed: int | None = None
    """For the self-check: one seed for every mask."""


def fused_forwards(module: nn.Module, fusion: Fusion) -> dict[nn.Module, Forward]:
    """A forward pass for each decoder layer that can be fused whole, and for each plain LoRA layer outside those.
    With a compiler, also for the MLPs and norms of other layers."""
    if fusion.whole_layers and is_fusable(module):
        return {module: partial(_decoder_layer, module, fusion)}
    if fusion.executor.compiler and is_compilable(module):
        return {module: fusion.executor.compiler.forward_of(module)}
    if isinstance(module, lora.LoraLayer):
        is_plain = "forward" not in vars(module) and linear_parts(module)
        return {module: partial(_lora_layer, module, fusion)} if is_plain else {}
    children = [child for child in module._modules.values() if child is not None]
    return {layer: forward for child in children for layer, forward in fused_forwards(child, fusion).items()}


@contextmanager
def patched_forwards(forwards: Mapping[nn.Module, Forward]) -> Iterator[None]:
    earlier = {module: vars(module)["forward"] for module in forwards if "forward" in vars(module)}  # accelerate's
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module in forwards:
            del vars(module)["forward"]
        for module, forward in earlier.items():
            vars(module)["forward"] = forward


def is_fusable(layer: Any) -> bool:
    """Llama's layer, with plain LoRA adapters or none, in which nothing is hooked."""
    kind = _class_of(layer).__name__.removesuffix("DecoderLayer")
    if kind not in LLAMA_KINDS or not _is_stock(layer, f"{kind}DecoderLayer") or "forward" in vars(layer):
        return False
    attention, mlp = layer.self_attn, layer.mlp
    if not (_is_stock(attention, f"{kind}Attention") and _is_stock(mlp, f"{kind}MLP")):
        return False
    linears, norms = _linears(layer), _norms(layer)
    return (
        mlp.config.hidden_act == "silu"
        and not attention.attention_dropout
        and all(_is_stock(norm, f"{kind}RMSNorm") for norm in norms)
        and not any(map(is_hooked, (attention, mlp, mlp.act_fn, *norms, *linears)))
        and all(map(linear_parts, linears))
    )


def is_compilable(module: nn.Module) -> bool:
    """One of transformers' MLPs or RMS norms, whose weights are whole and which nobody has hooked."""
    name = type(module).__name__
    if not (name.endswith(("MLP", "RMSNorm")) and _is_stock(module, name)) or "_is_fsdp_managed_module" in vars(module):
        return False
    return not any(is_hooked(part) or "compute_dtype" in vars(part) for part in module.modules())


def runs_fused(layer: nn.Module, dtype: torch.dtype, device: torch.device) -> bool:
    """Whether a whole layer is fused for inputs of that dtype, under the present autocast."""
    return is_fusable(layer) and _product_dtype(_all_parts(_linears(layer)), dtype, device) is not None


def through_head(head: nn.Module, executor: Executor, rows: Tensor) -> Tensor:
    """A head that trains under autocast runs itself, since autocast casts its weight once for all chunks."""
    parts = linear_parts(head) if type(head) is nn.Linear else None
    dtype = parts and _product_dtype([parts], rows.dtype, rows.device)
    if parts is None or not dtype or (parts.weight.requires_grad and parts.weight.dtype != dtype):
        return head(rows)
    return fused_linear(Executor(executor.kernels), Block([parts], (), dtype, [None]), rows)


def draw_seeds(count: int, device: torch.device) -> Tensor:
    """From the generator that plain dropout uses, so that recomputation and a resume draw the same masks."""
    return torch.randint(-(2**31), 2**31 - 1, (count,), dtype=torch.int32, device=device)


def _lora_layer(layer: Any, fusion: Fusion, inputs: Tensor) -> Tensor:
    parts = _all_parts([layer])
    if (dtype := _product_dtype(parts, inputs.dtype, inputs.device)) is None:
        return type(layer).forward(layer, inputs)
    block = Block(parts, (), dtype, _seeds(parts, inputs.device, fusion))
    output = fused_linear(fusion.executor, block, inputs.reshape(-1, inputs.shape[-1]))
    # A 4-bit layer answers in its input's dtype, even under autocast.
    return output.view(*inputs.shape[:-1], output.shape[1]).to(inputs.dtype if parts[0].compute_dtype else dtype)


def _decoder_layer(layer: Any, fusion: Fusion, hidden_states: Tensor, **given: Any) -> Tensor:
    """The parameters are read only now, because FSDP puts other ones in place for the length of this call."""
    parts, attention = _all_parts(_linears(layer)), layer.self_attn
    if (dtype := _product_dtype(parts, hidden_states.dtype, hidden_states.device)) is None:
        return type(layer).forward(layer, hidden_states, **given)
    x, call, (cos, sin) = hidden_states.squeeze(0), given["ftswift_packed"], given["position_embeddings"]
    mlp_norm, *norms = (Norm(norm.weight, norm.variance_epsilon, norm.weight.requires_grad) for norm in _norms(layer))
    each_seed = _seeds(parts, x.device, fusion)
    params = attention_params(call, given["attention_mask"], scale=attention.scaling)
    block = Block(parts[:3], norms, dtype, each_seed[:3])
    attended = fused_attention(fusion.executor, block, call, params, x, cos[0], sin[0])
    block = Block(parts[3:], [mlp_norm], dtype, each_seed[3:])
    if fusion.last_slots is None or attention.layer_idx < attention.config.num_hidden_layers - 1:
        # As matmul reshapes its result: FSDP warns about a layer that returns a view.
        return torch.ops.aten._unsafe_view(fused_mlp(fusion.executor, block, x, attended), hidden_states.shape)
    slots = fusion.last_slots.to(x.device)
    output = fused_mlp(fusion.executor, block, x.index_select(0, slots), attended.index_select(0, slots))
    return torch.zeros_like(hidden_states).index_copy(1, slots, output.unsqueeze(0))


def _product_dtype(linears: Sequence[LinearParts], dtype: torch.dtype, device: torch.device) -> torch.dtype | None:
    """None where the model's own layers would mix precisions, as fp32 adapters on half weights do without autocast."""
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
    parts = [each for layer in layers if (each := linear_parts(layer))]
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
    return _class_of(module).__name__ == name and _class_of(module).__module__.startswith("transformers.models.")


def _class_of(module: nn.Module) -> type:
    """FSDP2 makes a subclass of a layer that it shards, and leaves its forward pass alone."""
    kind = type(module)
    return kind.__bases__[-1] if kind.__name__ == f"FSDP{kind.__bases__[-1].__name__}" else kind
