"""Stopping a run before a step that would ruin its weights."""

from typing import Any

import torch
from transformers import TrainerCallback

from ftswift.errors import FtswiftError


class DivergenceGuard(TrainerCallback):
    def __init__(self) -> None:
        self._loss = torch.zeros(())

    def watch(self, loss: torch.Tensor) -> None:
        self._loss = self._loss.to(loss.device) + loss

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, model: torch.nn.Module, **_: Any) -> None:
        loss, self._loss = self._loss, torch.zeros(())
        if not loss.isfinite():
            raise _diverged("loss", state, args)
        # The fp16 scaler overflows on purpose now and then, and skips that step by itself.
        gradients = [] if args.fp16 else [p.grad for p in model.parameters() if p.grad is not None]
        if gradients and not torch.nn.utils.get_total_norm(gradients).isfinite():
            raise _diverged("gradient", state, args)


@torch.no_grad()
def refuse_non_finite_weights(model: torch.nn.Module, state: Any, args: Any) -> None:
    """A finite gradient can still overflow a weight. Saved, that would push out a good checkpoint."""
    sums = [weight.sum(dtype=torch.float32).cpu() for weight in model.parameters() if weight.requires_grad]
    if sums and not torch.stack(sums).isfinite().all():
        raise FtswiftError(
            f"A weight became NaN or infinite by step {state.global_step}, which is not saved; {_advice(args)}"
        )


def _diverged(what: str, state: Any, args: Any) -> FtswiftError:
    step = state.global_step + 1
    return FtswiftError(
        f"The {what} became NaN or infinite at step {step}, so the run stopped before that update; {_advice(args)}"
    )


def _advice(args: Any) -> str:
    precision = ", or use --dtype bf16 or fp32" if args.fp16 else ", or try --dtype fp32" if args.bf16 else ""
    return f"earlier checkpoints are kept. Lower --learning_rate (now {args.learning_rate:g}){precision}."
