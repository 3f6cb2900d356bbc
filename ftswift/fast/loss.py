"""Cross-entropy over the labelled positions, a chunk of logits at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ftswift.fast.kernels.eager import EAGER, Kernels

# Of a chunk's logits, while an fp16 chunk's gradient is taken.
FP32_COPIES = 4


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
    kernels: Kernels = EAGER,
    in_fp16: bool = False,
) -> LabelLoss:
    """`hidden` is (labels, width); `parameters` are the trainable ones that `logits_of` uses. The kernel
    may write over what `logits_of` returns.

    A chunk's gradient is taken while its logits exist, so they are neither kept nor computed twice. But `in_fp16`
    it would underflow without the loss's scale, which only the backward pass knows: there the logits are made again.
    """
    wants_gradient = torch.is_grad_enabled() and (hidden.requires_grad or bool(parameters))
    if in_fp16 and wants_gradient:

        def of_chunk(rows: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            return _ChunkedLoss.apply(
                logits_of(rows).float(), labels, torch.clone, kernels, smoothing, chunk_rows, True
            )

        chunks = zip(*(each.split(-(-chunk_rows // FP32_COPIES)) for each in (hidden, targets)), strict=True)
        totals, losses, hits = zip(
            *(checkpoint(of_chunk, *chunk, use_reentrant=False) for chunk in chunks), strict=True
        )
        return LabelLoss(torch.stack(totals).sum(), torch.cat(losses), torch.stack(hits).sum())
    return LabelLoss(
        *_ChunkedLoss.apply(hidden, targets, logits_of, kernels, smoothing, chunk_rows, wants_gradient, *parameters)
    )


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        targets: Tensor,
        logits_of: Callable[[Tensor], Tensor],
        kernels: Kernels,
        smoothing: float,
        chunk_rows: int,
        wants_gradient: bool,
        *parameters: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        # Made first: small results allocated between chunks would keep malloc from reusing the chunks' memory.
        each, hits = hidden.new_empty(len(hidden), dtype=torch.float32), hidden.new_empty(len(hidden), dtype=torch.bool)
        grad_hidden = torch.empty_like(hidden) if wants_gradient else hidden.new_empty(0)
        totals = [torch.zeros_like(p, dtype=torch.float32) for p in parameters] if wants_gradient else []

        def take(rows: slice) -> None:
            """A function, so that one chunk's logits are freed before the next one's are made."""
            with torch.set_grad_enabled(wants_gradient):
                chunk = hidden[rows].detach().requires_grad_(wants_gradient)
                logits = logits_of(chunk)
            each[rows], hits[rows], grad_logits = kernels.cross_entropy(
                logits.detach(), targets[rows].to(logits.device), smoothing, wants_gradient
            )
            if grad_logits is not None:
                grad_hidden[rows], *grad_parameters = torch.autograd.grad(
                    logits, [chunk, *parameters], grad_logits, materialize_grads=True
                )
                for total, gradient in zip(totals, grad_parameters, strict=True):
                    total += gradient

        # With no labels the head still runs once, as the other ranks' does.
        for start in range(0, len(hidden) or 1, chunk_rows):
            take(slice(start, start + chunk_rows))
        if wants_gradient:
            ctx.save_for_backward(grad_hidden, *totals)
        correct = hits.sum()
        ctx.mark_non_differentiable(each, correct)
        return each.sum(), each, correct

    @staticmethod
    def backward(ctx: Any, grad_total: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        grad_hidden, *grad_parameters = (saved.float() * grad_total.to(saved.device) for saved in ctx.saved_tensors)
        return (grad_hidden, None, None, None, None, None, None, *grad_parameters)
