"""Stopping a run whose loss or gradient has become NaN or infinite, before that step is saved."""

from typing import Any

import torch
from torch import Tensor
from transformers import TrainerCallback
from typing_extensions import override

from ftswift.checkpoint.save.finite_weights import divergence_advice
from ftswift.utils.errors import FtswiftError
from ftswift.utils.trainer_protocol import PublicTrainer
from ftswift_backends.base import Backend

CHECKED = ("loss", "gradient")


class DivergenceGuard(TrainerCallback):
    """Stops a diverged run. On a CPU it does so before the update.

    Where reading a value would stall the device, it counts bad steps there, and the trainer calls `check` before each
    log, validation and save.
    """

    def __init__(self, trainer: PublicTrainer, backend: Backend) -> None:
        self._trainer, self._backend = trainer, backend
        self._loss: Tensor | None = None
        self._bad_steps: Tensor | None = None
        """For each of `CHECKED`: the steps from the first that was not finite to the latest."""
        self._latest_step = 0
        self.grad_norm: Tensor | float | None = None
        """The norm of the step's gradients, as the Trainer found it."""

    def add_loss(self, loss: Tensor) -> None:
        """Adds one batch's loss to the step's."""
        self._loss = loss if self._loss is None else self._loss + loss

    @override
    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._loss = self._bad_steps = None

    @override
    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        backend, model = self._backend, self._trainer.model_wrapped
        loss, self._loss = torch.zeros((), device=args.device) if self._loss is None else self._loss, None
        # The fp16 scaler overflows on purpose now and then, and skips that step by itself.
        norm = loss if args.fp16 else backend.gradient_norm(model, self.grad_norm).to(loss.device)
        is_bad, earlier = ~torch.stack([loss.isfinite(), norm.isfinite()]), self._bad_steps
        self._bad_steps = is_bad.int() if earlier is None else earlier + (is_bad | (earlier > 0))
        self._latest_step = state.global_step + 1
        if not backend.is_async:
            self.check()

    def check(self) -> None:
        """Raises if any step since the last check diverged on any rank. Every rank must call it."""
        if self._bad_steps is None:
            return
        backend, bad_steps, self._bad_steps = self._backend, self._bad_steps, None
        counts = [max(each) for each in zip(*backend.ranks.all_gather(bad_steps.cpu().tolist()), strict=True)]
        if most := max(counts):
            outcome = "with nothing saved since" if backend.is_async else "before that update"
            raise FtswiftError(
                f"The {CHECKED[counts.index(most)]} became NaN or infinite at step {self._latest_step - most + 1}, "
                f"so the run stopped {outcome}; {divergence_advice(self._trainer.args)}"
            )
