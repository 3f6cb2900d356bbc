"""Cross-entropy over the labelled positions, a chunk of logits at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ftswift.fast.kernels.eager import EAGER, Kernels

# The fp32 copies of a chunk's logits that exist while it is recomputed in the backward pass.
FP32_COPIES = 4


LogitLoss = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Returns each label's loss in a chunk, from the logits, the labels' places among all labels, and their ids."""
ChunkLoss = Callable[[Tensor, int, bool], tuple[Tensor, Tensor, Tensor | None]]
"""Takes logits, their first label's place, and whether to differentiate. Returns what `Kernels.cross_entropy` does."""


@dataclass(frozen=True)
class LabelLoss:
    """The cross-entropy of a micro-batch's labels."""

    total: Tensor
    """The sum over the labels."""
    per_token: Tensor
    """(labels,). It has a gradient only if `per_token_grad` was asked for."""
    is_correct: Tensor
    """(labels,). Whether each label was the likeliest token."""

    @property
    def correct(self) -> Tensor:
        """How many labels were the likeliest token."""
        return self.is_correct.sum()


def chunked_cross_entropy(
    hidden: Tensor,
    targets: Tensor,
    lm_head: Callable[[Tensor], Tensor],
    *,
    parameters: Sequence[Tensor],
    smoothing: float,
    chunk_rows: int,
    kernels: Kernels = EAGER,
    in_fp16: bool = False,
    per_token_grad: bool = False,
    logit_loss: LogitLoss | None = None,
) -> LabelLoss:
    """Computes the cross-entropy of `lm_head(hidden)` without ever holding more than `chunk_rows` rows of logits.

    `hidden` is (labels, hidden size), and `parameters` are the trainable ones that `lm_head` uses. The kernel may
    overwrite what `lm_head` returns. A `logit_loss` takes the cross-entropy's place.

    A chunk's gradient is taken in the forward pass, while its logits exist, and the backward pass only scales it. Two
    cases need the incoming gradient first, so they recompute the logits in the backward pass: fp16, which would
    underflow without the loss scale, and a trainable head whose tokens are weighted one by one.
    """
    needs_grad = torch.is_grad_enabled() and (hidden.requires_grad or bool(parameters))
    short_rows = -(-chunk_rows // FP32_COPIES)

    def chunk_loss(logits: Tensor, start: int, needs_grad: bool) -> tuple[Tensor, Tensor, Tensor | None]:
        labels = targets[start : start + len(logits)].to(logits.device)
        if logit_loss is None:
            return kernels.cross_entropy(logits, labels, smoothing, needs_grad)
        with torch.set_grad_enabled(needs_grad):
            losses = logit_loss(logits.requires_grad_(needs_grad), torch.arange(start, start + len(logits)), labels)
            gradient = torch.autograd.grad(losses.sum(), logits)[0] if needs_grad else None
        return losses.detach(), logits.argmax(1) == labels, gradient

    if needs_grad and (in_fp16 or (per_token_grad and parameters)):

        def recomputed(rows: Tensor, start: int) -> tuple[Tensor, Tensor, Tensor]:
            settings = lambda logits, *_: chunk_loss(logits, start, True), chunk_rows, True, per_token_grad
            return _ChunkedLoss.apply(lm_head(rows).float(), torch.clone, *settings)

        chunks = zip(hidden.split(short_rows), count(step=short_rows))
        results = (checkpoint(recomputed, *chunk, use_reentrant=False) for chunk in chunks)
        totals, losses, is_correct = zip(*results, strict=True)
        return LabelLoss(torch.stack(totals).sum(), torch.cat(losses), torch.cat(is_correct))
    settings = chunk_loss, short_rows if logit_loss else chunk_rows, needs_grad, per_token_grad
    return LabelLoss(*_ChunkedLoss.apply(hidden, lm_head, *settings, *parameters))


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        lm_head: Callable[[Tensor], Tensor],
        chunk_loss: ChunkLoss,
        chunk_rows: int,
        needs_grad: bool,
        per_token_grad: bool,
        *parameters: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        # Allocated first: small results made between chunks would keep malloc from reusing the chunks' memory.
        losses = hidden.new_empty(len(hidden), dtype=torch.float32)
        is_correct = hidden.new_empty(len(hidden), dtype=torch.bool)
        grad_hidden = torch.empty_like(hidden) if needs_grad else hidden.new_empty(0)
        grad_parameters = [torch.zeros_like(p, dtype=torch.float32) for p in parameters] if needs_grad else []

        def run_chunk(rows: slice) -> None:
            """Is a function so that one chunk's logits are freed before the next one's are made."""
            with torch.set_grad_enabled(needs_grad):
                chunk = hidden[rows].detach().requires_grad_(needs_grad)
                logits = lm_head(chunk)
            losses[rows], is_correct[rows], grad_logits = chunk_loss(logits.detach(), rows.start, needs_grad)
            if grad_logits is not None:
                grad_hidden[rows], *chunk_grads = torch.autograd.grad(
                    logits, [chunk, *parameters], grad_logits, materialize_grads=True
                )
                for total, gradient in zip(grad_parameters, chunk_grads, strict=True):
                    total += gradient

        # With no labels the head still runs once, as it does on the other ranks.
        for start in range(0, len(hidden) or 1, chunk_rows):
            run_chunk(slice(start, start + chunk_rows))
        if needs_grad:
            ctx.save_for_backward(grad_hidden, *grad_parameters)
        ctx.per_token_grad = per_token_grad
        ctx.mark_non_differentiable(is_correct, *(() if per_token_grad else (losses,)))
        return losses.sum(), losses, is_correct

    @staticmethod
    def backward(ctx: Any, grad_total: Tensor, grad_losses: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        # Row i of `grad_hidden` depends on label i alone, so a token's weight just scales its row.
        scale = (grad_total + grad_losses).unsqueeze(1) if ctx.per_token_grad else grad_total
        grad_hidden, *grad_parameters = (saved.float() * scale.to(saved.device) for saved in ctx.saved_tensors)
        return (grad_hidden, *[None] * 5, *grad_parameters)
