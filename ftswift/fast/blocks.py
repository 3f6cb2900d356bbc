"""A Llama-style decoder layer around its attention kernel, forward and backward, as pure functions of tensors.

Each is `function(kernels, weights, *activations)`, and each activation has a row for each token. Norms, rotary
embedding and SwiGLU are computed again in the backward pass, and not kept."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ftswift.fast import linear
from ftswift.fast.kernels.eager import Kernels, Norm
from ftswift.fast.linear import Linear, LinearGrads

# Of each linear layer, and of each norm's weight.
WeightGrads = tuple[list[LinearGrads], list[Tensor | None]]


class Weights(NamedTuple):
    """Before attention: q, k and v; the input's norm, and any for query and key heads.
    After it: o, gate, up and down; the MLP's norm."""

    linears: tuple[Linear, ...]
    norms: tuple[Norm, ...]


def qkv_forward(
    kernels: Kernels, weights: Weights, x: Tensor, cos: Tensor, sin: Tensor
) -> tuple[Tensor, Tensor, list[Tensor], list[Tensor]]:
    """The rotated query and key; the projected query, key and value; and LoRA's reduced inputs."""
    normed = kernels.rms_norm(x, weights.norms[0], weights.linears[0].weight.dtype)
    outputs, reduced = linear.forward(kernels, weights.linears, normed)
    projected = [output.unflatten(1, (-1, cos.shape[1])) for output in outputs]
    return *rotate(kernels, weights.norms[1:], projected[0], projected[1], cos, sin), projected, reduced


def rotate(
    kernels: Kernels, head_norms: Sequence[Norm], query: Tensor, key: Tensor, cos: Tensor, sin: Tensor
) -> tuple[Tensor, Tensor]:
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
    reduced: Sequence[Tensor],
) -> tuple[Tensor, WeightGrads]:
    """`grads` are of the rotated query and key, and the value. Only head norms need the `projected` query and key."""
    query_norm, key_norm = weights.norms[1:] or (None, None)
    grad_query, grad_query_norm = kernels.rotary_backward(grads[0], projected[0], cos, sin, query_norm)
    grad_key, grad_key_norm = kernels.rotary_backward(grads[1], projected[1], cos, sin, key_norm)
    grads = [grad.flatten(1) for grad in (grad_query, grad_key, grads[2])]
    grad_x, grad_linears, grad_norm = _normed_linears_backward(
        kernels, weights.norms[0], weights.linears, x, reduced, grads
    )
    return grad_x, (grad_linears, [grad_norm, grad_query_norm, grad_key_norm][: len(weights.norms)])


def mlp_forward(
    kernels: Kernels, weights: Weights, x: Tensor, attended: Tensor
) -> tuple[Tensor, list[Tensor], list[list[Tensor]]]:
    """From attention's output to the layer's. Also the MLP's input, gate and up; and LoRA's reduced inputs."""
    out, gate_up, down = weights.linears[:1], weights.linears[1:3], weights.linears[3:]
    (update,), reduced_out = linear.forward(kernels, out, attended)
    x = _plus_residual(update, x)
    normed = kernels.rms_norm(x, weights.norms[0], attended.dtype)
    (gate, up), reduced_gate_up = linear.forward(kernels, gate_up, normed)
    (update,), reduced_down = linear.forward(kernels, down, kernels.swiglu(gate, up))
    return _plus_residual(update, x), [x, gate, up], [reduced_out, reduced_gate_up, reduced_down]


def mlp_backward(
    kernels: Kernels,
    weights: Weights,
    grad: Tensor,
    attended: Tensor,
    kept: Sequence[Tensor],
    reduced: Sequence[Sequence[Tensor]],
) -> tuple[Tensor, Tensor, WeightGrads]:
    """The gradients of x and of attention's output."""
    out, gate_up, down = weights.linears[:1], weights.linears[1:3], weights.linears[3:]
    x, gate, up = kept
    grads = [grad.to(attended.dtype)]
    grad_reduced = linear.reduced_backward(kernels, down, grads)
    hidden, *grad_gate_up = kernels.swiglu_backward(linear.input_backward(kernels, down, grads, grad_reduced), gate, up)
    grad_down = linear.weights_backward(kernels, down, hidden, reduced[2], grads, grad_reduced)
    del hidden
    grad_x, grad_gate_and_up, grad_norm = _normed_linears_backward(
        kernels, weights.norms[0], gate_up, x, reduced[1], grad_gate_up, grad
    )
    grad_attended, grad_out = linear_backward(kernels, out, grad_x.to(attended.dtype), attended, reduced[0])
    return grad_x, grad_attended, ([*grad_out, *grad_gate_and_up, *grad_down], [grad_norm])


def linear_backward(
    kernels: Kernels, layers: Sequence[Linear], grad: Tensor, x: Tensor, reduced: Sequence[Tensor]
) -> tuple[Tensor, list[LinearGrads]]:
    """Of one layer whose input was kept."""
    grad_reduced = linear.reduced_backward(kernels, layers, [grad])
    grad_x = linear.input_backward(kernels, layers, [grad], grad_reduced)
    return grad_x, linear.weights_backward(kernels, layers, x, reduced, [grad], grad_reduced)


def _normed_linears_backward(
    kernels: Kernels,
    norm: Norm,
    layers: Sequence[Linear],
    x: Tensor,
    reduced: Sequence[Tensor],
    grads: Sequence[Tensor],
    grad_residual: Tensor | None = None,
) -> tuple[Tensor, list[LinearGrads], Tensor | None]:
    grad_reduced = linear.reduced_backward(kernels, layers, grads)
    grad_normed = linear.input_backward(kernels, layers, grads, grad_reduced)
    normed, grad_x, grad_norm = kernels.rms_norm_backward(grad_normed, x, norm, grad_residual)
    return grad_x, linear.weights_backward(kernels, layers, normed, reduced, grads, grad_reduced), grad_norm


def _plus_residual(update: Tensor, x: Tensor) -> Tensor:
    """Under autocast, fp32 weights have an fp32 residual stream."""
    return update.add_(x) if update.dtype == x.dtype else x + update
