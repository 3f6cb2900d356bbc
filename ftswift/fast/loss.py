"""Cross-entropy over the labelled positions, a chunk of logits at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class LabelLoss:
    total: Tensor
    """The sum over the labels, with a graph."""
    each: Tensor
    correct: Tensor
    """How many labels were the likeliest token."""


def chunked_cross_entropy(
    hidden: Tensor,
    targets: Tensor,
    logits_of: Callable[[Tensor], Tensor],
    *,
    parameters: Sequence[Tensor],
    smoothing: float,
    chunk_rows: int,
) -> LabelLoss:
    """`hidden` is (labels, width); `parameters` are the trainable ones that `logits_of` uses.

    A chunk's gradient is taken while its logits exist, so they are neither kept nor computed twice.
    """
    wants_gradient = torch.is_grad_enabled() and (hidden.requires_grad or bool(parameters))
    return LabelLoss(
        *_ChunkedLoss.apply(hidden, targets, logits_of, smoothing, chunk_rows, wants_gradient, *parameters)
    )


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        targets: Tensor,
        logits_of: Callable[[Tensor], Tensor],
        smoothing: float,
        chunk_rows: int,
        wants_gradient: bool,
        *parameters: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        losses, hits, hidden_gradients = [], [], []
        totals = [torch.zeros_like(p, dtype=torch.float32) for p in parameters] if wants_gradient else []
        for rows, wanted in zip(hidden.split(chunk_rows), targets.split(chunk_rows), strict=True):
            with torch.set_grad_enabled(wants_gradient):
                chunk = rows.detach().requires_grad_(wants_gradient)
                logits = logits_of(chunk)
            wanted = wanted.to(logits.device).unsqueeze(1)
            log_probabilities = logits.log_softmax(-1, dtype=torch.float32)
            at_label = log_probabilities.gather(1, wanted).squeeze(1)
            hits.append(at_label >= log_probabilities.amax(-1))
            losses.append(-torch.lerp(at_label, log_probabilities.mean(-1), smoothing) if smoothing else -at_label)
            if wants_gradient:
                slope = _logit_gradient(log_probabilities, wanted, smoothing).to(logits.dtype)
                of_chunk, *of_parameters = torch.autograd.grad(
                    logits, [chunk, *parameters], slope, materialize_grads=True
                )
                hidden_gradients.append(of_chunk)
                for total, gradient in zip(totals, of_parameters, strict=True):
                    total += gradient
        if wants_gradient:
            ctx.save_for_backward(torch.cat(hidden_gradients), *totals)
        each, correct = torch.cat(losses), torch.cat(hits).sum()
        ctx.mark_non_differentiable(each, correct)
        return each.sum(), each, correct

    @staticmethod
    def backward(ctx: Any, of_total: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        of_hidden, *of_parameters = (saved.float() * of_total.to(saved.device) for saved in ctx.saved_tensors)
        return (of_hidden, None, None, None, None, None, *of_parameters)


def _logit_gradient(log_probabilities: Tensor, wanted: Tensor, smoothing: float) -> Tensor:
    """softmax - (1 - smoothing) x one-hot - smoothing / vocabulary, written over its argument."""
    slope = log_probabilities.exp_()
    if smoothing:
        slope -= smoothing / slope.shape[-1]
    return slope.scatter_add_(1, wanted, slope.new_full(wanted.shape, smoothing - 1))
