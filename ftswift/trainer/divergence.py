"""Stopping a run before a step that would ruin its weights."""

from collections.abc import Iterable
from typing import Any

import torch
from transformers import TrainerCallback

from ftswift.errors import FtswiftError

CHECKED = ("loss", "gradient")


class DivergenceGuard(TrainerCallback):
    """On a device that a look at a value would stall, it looks at each log instead."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._loss = torch.zeros(())
        self._finite_since_log: torch.Tensor | None = None

    def watch(self, loss: torch.Tensor) -> None:
        self._loss = self._loss.to(loss.device) + loss

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        backend = self._trainer._backend
        loss, self._loss = self._loss, torch.zeros(())
        # The fp16 scaler overflows on purpose now and then, and skips that step by itself.
        norm = loss if args.fp16 else backend.gradient_norm(self._trainer).to(loss.device)
        finite = torch.stack([loss.isfinite(), norm.isfinite()])
        if backend.is_lazy:
            earlier = self._finite_since_log
            self._finite_since_log = finite if earlier is None else earlier & finite
        else:
            self._stop_unless(finite, f"at step {state.global_step + 1}, so the run stopped before that update")

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if self._finite_since_log is not None and "loss" in logs:
            finite, self._finite_since_log = self._finite_since_log, None
            self._stop_unless(finite, f"by step {state.global_step}, so the run stopped")

    def _stop_unless(self, finite: torch.Tensor, when: str) -> None:
        by_rank = self._trainer._backend.ranks.gather(finite.cpu().tolist())
        for what, verdicts in zip(CHECKED, zip(*by_rank, strict=True), strict=True):
            if not all(verdicts):
                raise FtswiftError(f"The {what} became NaN or infinite {when}; {_advice(self._trainer.args)}")


@torch.no_grad()
def refuse_non_finite_weights(weights: Iterable[torch.Tensor], state: Any, args: Any) -> None:
    """A finite gradient can still overflow a weight. Saved, that would push out a good checkpoint."""
    sums = [weight.sum(dtype=torch.float32).cpu() for weight in weights]
    if sums and not torch.stack(sums).isfinite().all():
        raise FtswiftError(
            f"A weight became NaN or infinite by step {state.global_step}, which is not saved; {_advice(args)}"
        )


def _advice(args: Any) -> str:
    precision = ", or use --dtype bf16 or fp32" if args.fp16 else ", or try --dtype fp32" if args.bf16 else ""
    return f"earlier checkpoints are kept. Lower --learning_rate (now {args.learning_rate:g}){precision}."
