"""The forward and backward passes of a Llama-style decoder layer around its attention, as pure functions of tensors.

Each is called as `function(kernels, weights, *activations)`, and each activation has one row per token. Norms, rotary
embedding and SwiGLU are recomputed in the backward pass, not saved. `lora_hidden` is LoRA's x A^T; see `linear.py`.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ftswift.fast import linear
from ftswift.fast.kernels.eager import Kernels, Norm
from ftswift.fast.linear import Linear, LinearGrads

# The gradients of each linear layer's parameters, and of each norm's weight.
WeightGrads = tuple[list[LinearGrads], list[Tensor | None]]


class Weights(NamedTuple):
    """The weights of one half of a decoder layer.

    Before attention: the q, k and v projections; the input norm, and any query and key norms. After attention: the o,
    gate, up and down projections; the MLP's norm.
    """

    linears: tuple[Linear, ...]
    norms: tuple[Norm, ...]


def qkv_forward(
    kernels: Kernels, weights: Weights, x: Tensor, cos: Tensor, sin: Tensor
) -> tuple[Tensor, Tensor, list[Tensor], list[Tensor]]:
    """Runs the input norm, the q, k and v projections and rotary embedding on x (tokens, hidden size).

    Returns the rotated query and key, the three projections as (tokens, heads, head size), and `lora_hidden`.
    """
    normed = kernels.rms_norm(x, weights.norms[0], weights.linears[0].weight.dtype)
    outputs, lora_hidden = linear.forward(kernels, weights.linears, normed)
    projected = [output.unflatten(1, (-1, cos.shape[1])) for output in outputs]
    return *rotate(kernels, weights.norms[1:], projected[0], projected[1], cos, sin), projected, lora_hidden


def rotate(
    kernels: Kernels, head_norms: Sequence[Norm], query: Tensor, key: Tensor, cos: Tensor, sin: Tensor
) -> tuple[Tensor, Tensor]:
    """Applies rotary embedding to the query and key, after their norms if the model has any."""
    query_norm, key_norm = head_norms or (None, None)
    return kernels.rotary(query, cos, sin, query_norm), kernels.rotary(key, cos, sin, key_norm)


def qkv_backward(
    kernels: Kernels,
    weights: Weights,
    grads: Sequence[Tensor],
    x: Tensor,
    projected: Sequence[Tensor | None],
    cos: Tensor,
    sin: Tensor,
    lora_hidden: Sequence[Tensor],
) -> tuple[Tensor, WeightGrads]:
    """Returns the gradients of x and of the weights, given `grads` for the rotated query and key and for the value.

    Only a model with query and key norms needs the `projected` query and key.
    """
    query_norm, key_norm = weights.norms[1:] or (None, None)
    grad_query, grad_query_norm = kernels.rotary_backward(grads[0], projected[0], cos, sin, query_norm)
    grad_key, grad_key_norm = kernels.rotary_backward(grads[1], projected[1], cos, sin, key_norm)
    grads = [grad.flatten(1) for grad in (grad_query, grad_key, grads[2])]
    grad_x, grad_linears, grad_norm = _normed_linears_backward(
        kernels, weights.norms[0], weights.linears, x, lora_hidden, grads
    )
    return grad_x, (grad_linears, [grad_norm, grad_query_norm, grad_key_norm][: len(weights.norms)])


def mlp_forward(
    kernels: Kernels, weights: Weights, x: Tensor, attention_output: Tensor
) -> tuple[Tensor, list[Tensor], list[list[Tensor]]]:
    """Runs the o projection, the MLP and both residual additions.

    Returns the layer's output, the tensors to save (the MLP's input, gate and up), and `lora_hidden`.
    """
    o_proj, gate_up, down = weights.linears[:1], weights.linears[1:3], weights.linears[3:]
    (update,), lora_hidden_o = linear.forward(kernels, o_proj, attention_output)
    x = _add_residual(update, x)
    normed = kernels.rms_norm(x, weights.norms[0], attention_output.dtype)
    (gate, up), lora_hidden_gate_up = linear.forward(kernels, gate_up, normed)
    (update,), lora_hidden_down = linear.forward(kernels, down, kernels.swiglu(gate, up))
    return _add_residual(update, x), [x, gate, up], [lora_hidden_o, lora_hidden_gate_up, lora_hidden_down]


def mlp_backward(
    kernels: Kernels,
    weights: Weights,
    grad: Tensor,
    attention_output: Tensor,
    saved: Sequence[Tensor],
    lora_hidden: Sequence[Sequence[Tensor]],
) -> tuple[Tensor, Tensor, WeightGrads]:
    """Returns the gradients of x, of `attention_output` and of the weights, given that of the layer's output."""
    o_proj, gate_up, down = weights.linears[:1], weights.linears[1:3], weights.linears[3:]
    x, gate, up = saved
    grads = [grad.to(attention_output.dtype)]
    grad_lora_hidden = linear.lora_hidden_backward(kernels, down, grads)
    hidden, *grad_gate_up = kernels.swiglu_backward(
        linear.input_backward(kernels, down, grads, grad_lora_hidden), gate, up
    )
    grad_down = linear.weights_backward(kernels, down, hidden, lora_hidden[2], grads, grad_lora_hidden)
    del hidden
    grad_x, grad_gate_and_up, grad_norm = _normed_linears_backward(
        kernels, weights.norms[0], gate_up, x, lora_hidden[1], grad_gate_up, grad
    )
    grad_attended, grad_o_proj = linear_backward(
        kernels, o_proj, grad_x.to(attention_output.dtype), attention_output, lora_hidden[0]
    )
    return grad_x, grad_attended, ([*grad_o_proj, *grad_gate_and_up, *grad_down], [grad_norm])


def linear_backward(
    kernels: Kernels, layers: Sequence[Linear], grad: Tensor, x: Tensor, lora_hidden: Sequence[Tensor]
) -> tuple[Tensor, list[LinearGrads]]:
    """Returns the input and weight gradients of a single linear layer whose input x was saved."""
    grad_lora_hidden = linear.lora_hidden_backward(kernels, layers, [grad])
    grad_x = linear.input_backward(kernels, layers, [grad], grad_lora_hidden)
    return grad_x, linear.weights_backward(kernels, layers, x, lora_hidden, [grad], grad_lora_hidden)


def _normed_linears_backward(
    kernels: Kernels,
    norm: Norm,
    layers: Sequence[Linear],
    x: Tensor,
    lora_hidden: Sequence[Tensor],
    grads: Sequence[Tensor],
    grad_residual: Tensor | None = None,
) -> tuple[Tensor, list[LinearGrads], Tensor | None]:
    grad_lora_hidden = linear.lora_hidden_backward(kernels, layers, grads)
    grad_normed = linear.input_backward(kernels, layers, grads, grad_lora_hidden)
    normed, grad_x, grad_norm = kernels.rms_norm_backward(grad_normed, x, norm, grad_residual)
    return grad_x, linear.weights_backward(kernels, layers, normed, lora_hidden, grads, grad_lora_hidden), grad_norm


def _add_residual(update: Tensor, x: Tensor) -> Tensor:
    """Adds in place where it can: under autocast, fp32 weights have an fp32 residual stream."""
    return update.add_(x) if update.dtype == x.dtype else x + update
