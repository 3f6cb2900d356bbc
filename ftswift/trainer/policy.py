"""The forward pass of a micro-batch on either path, and the `Policy` that objectives query."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn

from ftswift.data.images.inputs import without_lengths
from ftswift.fast.decoding import decoding_forwards
from ftswift.fast.layers import patched_forwards
from ftswift.fast.logprobs import padded_logprobs, plain_label_losses, plain_scores
from ftswift.fast.loss import LabelLoss, LogitLoss
from ftswift.fast.path import ForwardPass, TunedPath
from ftswift.fast.self_check import eval_mode
from ftswift.fast.transfer import to_device
from ftswift.models.reference import as_reference_model
from ftswift.objectives.batch import StepBatch
from ftswift.trainer.path_selection import PathSelector
from ftswift.utils.trainer_protocol import PublicTrainer
from ftswift_backends.base import Backend


@dataclass(frozen=True)
class MicroBatchPlan:
    """One forward pass over whole groups of a batch."""

    batch: StepBatch
    rows: list[int]
    """Empty in a dummy pass."""
    tuned: tuple[TunedPath, ForwardPass] | None = None
    """None on the plain path, where one pass takes the whole padded batch."""

    @classmethod
    def on_tuned_path(cls, batch: StepBatch, path: TunedPath, passes: list[ForwardPass]) -> list[Self]:
        """Finds the batch's rows in each of the tuned path's passes."""
        return [
            cls(batch, batch.rows_grouped_with(each.micro_batch.label_rows) if each.labels else [], (path, each))
            for each in passes
        ]

    def patched(self) -> AbstractContextManager[None]:
        """Puts the tuned path's layers in the model. It must surround the backward pass too."""
        return nullcontext() if self.tuned is None else self.tuned[0].patched(self.tuned[1])


@dataclass(frozen=True)
class ModelPolicy:
    """Computes log-probabilities or scores with a model, on the tuned path wherever a batch can take it."""

    model: nn.Module
    model_wrapped: nn.Module
    backend: Backend
    device: torch.device
    plan_passes: Callable[..., tuple[TunedPath, list[ForwardPass]] | None]
    """Takes the arguments of `PathSelector.plan`."""
    autocast: Callable[[], AbstractContextManager[Any]]
    temperature: float = 1.0
    fuses_lora: bool = False

    @classmethod
    def for_trainer(
        cls, trainer: PublicTrainer, backend: Backend, paths: PathSelector, wrapped: nn.Module, temperature: float
    ) -> Self:
        """Makes the policy of a Trainer's model."""

        @contextmanager
        def autocast() -> Iterator[None]:
            with trainer.compute_loss_context_manager(), trainer.accelerator.autocast():
                yield

        fuses_lora = paths.path is not None and paths.path.tuned_model.optimizations.fused_lora
        return cls(trainer.model, wrapped, backend, trainer.args.device, paths.plan, autocast, temperature, fuses_lora)

    @classmethod
    def for_frozen_model(
        cls, model: nn.Module, backend: Backend, path: TunedPath | None, autocast: Callable[[], Any], temperature: float
    ) -> Self:
        """Makes the policy of a model that no Trainer or engine holds."""

        def plan(inputs: Any, group_ids: list[int], *, single: bool) -> tuple[TunedPath, list[ForwardPass]] | None:
            return None if path is None or path.unsupported_reason(inputs) else (path, path.split(inputs, group_ids))

        return cls(model, model, backend, backend.device, plan, autocast, temperature)

    def split(self, batch: StepBatch, *, single: bool = False) -> list[MicroBatchPlan]:
        """Splits a batch into micro-batches of whole groups. Every rank must call it."""
        if (plan := self.plan_passes(batch.inputs, batch.group_ids.tolist(), single=single)) is not None:
            return MicroBatchPlan.on_tuned_path(batch, *plan)
        rows = batch.trained_rows()
        return [MicroBatchPlan(batch, rows)] if rows or self.backend.waits_for_every_pass else []

    def forward(
        self, module: nn.Module, plan: MicroBatchPlan, needs: str, logit_loss: LogitLoss | None = None
    ) -> tuple[Tensor, Tensor]:
        """Returns what an objective `needs` of a micro-batch, and how many of its labels were the likeliest token."""
        batch, per_token = plan.batch, needs in ("logprobs", "scores")
        with self.autocast():
            if plan.tuned is None:
                inputs = send_to_device(without_lengths(dict(batch.inputs)), self.device)
                losses = partial(plain_label_losses, temperature=self.temperature, logit_loss=logit_loss)
                plain: Callable[..., LabelLoss] = plain_scores if needs == "scores" else losses
                result = plain(self.model, module, inputs, batch.label_mask)
                label_rows = batch.label_mask.nonzero()[:, 0]
            else:
                path, micro_batch = plan.tuned[0], plan.tuned[1].micro_batch
                wrapper = module if self.backend.waits_for_every_pass else None
                label_rows = micro_batch.label_rows
                in_order = _in_pass_order(logit_loss, label_rows) if logit_loss else None
                result = path.tuned_model(
                    micro_batch, wrapper, per_token_grad=per_token, temperature=self.temperature, logit_loss=in_order
                )
        if not (per_token and plan.rows):
            return result.total, result.correct
        if needs == "scores":
            return result.per_token[to_device(label_rows.argsort(), result.per_token.device)], result.correct
        return padded_logprobs(result.per_token, label_rows, batch.label_mask[plan.rows]), result.correct

    @torch.no_grad()
    def logprobs(self, batch: StepBatch, *, reference: bool = False) -> Tensor:
        """Returns each label's log-probability, shaped like `labels` and on the host, without dropout or gradients."""
        model = self.model
        plans = self.split(batch)  # first, since it may run the self-check, which must see the adapter
        logprobs = torch.zeros(batch.label_mask.shape)
        with eval_mode(model), as_reference_model(model) if reference else nullcontext():
            for plan in plans:
                with plan.patched(), self.backend.forward_only(self.model_wrapped) as module:
                    outputs, _ = self.forward(module, plan, "logprobs")
                if plan.rows:
                    logprobs[plan.rows] = outputs.cpu()
        return logprobs

    @contextmanager
    def generating(self) -> Iterator[nn.Module]:
        """Gives the model, set up to generate in the run's precision."""
        with self.autocast(), patched_forwards(decoding_forwards(self.model) if self.fuses_lora else {}):
            yield self.model


def _in_pass_order(logit_loss: LogitLoss, label_rows: Tensor) -> LogitLoss:
    """An objective numbers the labels row by row, and a pass may hold the rows in any order."""
    places = label_rows.argsort(stable=True).argsort()
    return lambda logits, in_pass, labels: logit_loss(logits, places[in_pass], labels)
