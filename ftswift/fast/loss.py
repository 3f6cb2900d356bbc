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
        # Made first: small results allocated between chunks would keep malloc from reusing the chunks' memory.
        each, hits = hidden.new_empty(len(hidden), dtype=torch.float32), hidden.new_empty(len(hidden), dtype=torch.bool)
        of_hidden = torch.empty_like(hidden) if wants_gradient else hidden.new_empty(0)
        totals = [torch.zeros_like(p, dtype=torch.float32) for p in parameters] if wants_gradient else []

        def take(rows: slice) -> None:
            """A function, so that one chunk's logits are freed before the next one's are made."""
            with torch.set_grad_enabled(wants_gradient):
                chunk = hidden[rows].detach().requires_grad_(wants_gradient)
                logits = logits_of(chunk)
            wanted = targets[rows].to(logits.device).unsqueeze(1)
            log_probabilities = logits.log_softmax(-1, dtype=torch.float32)
            at_label = log_probabilities.gather(1, wanted).squeeze(1)
            hits[rows] = at_label >= log_probabilities.amax(-1)
            each[rows] = -torch.lerp(at_label, log_probabilities.mean(-1), smoothing) if smoothing else -at_label
            if wants_gradient:
                slope = _logit_gradient(log_probabilities, wanted, smoothing).to(logits.dtype)
                of_hidden[rows], *of_parameters = torch.autograd.grad(
                    logits, [chunk, *parameters], slope, materialize_grads=True
                )
                for total, gradient in zip(totals, of_parameters, strict=True):
                    total += gradient

        # With no labels the head still runs once, as the other ranks' does.
        for start in range(0, len(hidden) or 1, chunk_rows):
            take(slice(start, start + chunk_rows))
        if wants_gradient:
            ctx.save_for_backward(of_hidden, *totals)
        correct = hits.sum()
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
