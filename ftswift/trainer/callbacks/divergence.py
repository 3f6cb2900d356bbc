"""Stopping a run whose step has diverged, before that step is saved."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from transformers import TrainerCallback

from ftswift.utils.errors import FtswiftError

CHECKED = ("loss", "gradient")


class DivergenceGuard(TrainerCallback):
    """On a CPU it stops before the update. Where reading a value would stall the device, it counts there, and the
    trainer calls `check` before each log, validation and save."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._loss: Tensor | None = None
        self._bad_steps: Tensor | None = None
        """For each of `CHECKED`: the steps from the first that was not finite to the latest."""
        self._latest_step = 0
        self.norm: Tensor | float | None = None
        """Of the step's gradients, as the Trainer found it."""

    def watch(self, loss: Tensor) -> None:
        self._loss = loss if self._loss is None else self._loss + loss

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._loss = self._bad_steps = None

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        backend = self._trainer._backend
        loss, self._loss = torch.zeros((), device=args.device) if self._loss is None else self._loss, None
        # The fp16 scaler overflows on purpose now and then, and skips that step by itself.
        norm = loss if args.fp16 else backend.gradient_norm(self._trainer, self.norm).to(loss.device)
        is_bad, earlier = ~torch.stack([loss.isfinite(), norm.isfinite()]), self._bad_steps
        self._bad_steps = is_bad.int() if earlier is None else earlier + (is_bad | (earlier > 0))
        self._latest_step = state.global_step + 1
        if not backend.is_async:
            self.check()

    def check(self) -> None:
        """Every rank must call it."""
        if self._bad_steps is None:
            return
        backend, bad_steps, self._bad_steps = self._trainer._backend, self._bad_steps, None
        counts = [max(each) for each in zip(*backend.ranks.all_gather(bad_steps.cpu().tolist()), strict=True)]
        if most := max(counts):
            outcome = "with nothing saved since" if backend.is_async else "before that update"
            raise FtswiftError(
                f"The {CHECKED[counts.index(most)]} became NaN or infinite at step {self._latest_step - most + 1}, "
                f"so the run stopped {outcome}; {_advice(self._trainer.args)}"
            )


@torch.no_grad()
def check_weights_are_finite(weights: Iterable[torch.Tensor], state: Any, args: Any) -> None:
    """A finite gradient can still overflow a weight. Saved, that would push out a good checkpoint."""
    sums = [weight.sum(dtype=torch.float32).cpu() for weight in weights]
    if sums and not torch.stack(sums).isfinite().all():
        raise FtswiftError(
            f"A weight became NaN or infinite by step {state.global_step}, which is not saved; {_advice(args)}"
        )


def _advice(args: Any) -> str:
    precision = ", or use --dtype bf16 or fp32" if args.fp16 else ", or try --dtype fp32" if args.bf16 else ""
    return f"earlier checkpoints are kept. Lower --learning_rate (now {args.learning_rate:g}){precision}."
