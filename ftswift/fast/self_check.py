"""Tuned against plain on a few short rows, to learn which savings a model can take."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from ftswift.data.collation import PaddingCollator
from ftswift.data.encoding import IGNORED, Example
from ftswift.errors import one_line
from ftswift.fast import anatomy
from ftswift.fast.kernels import kernels_for
from ftswift.fast.planning import Limits
from ftswift.fast.tuned_model import Parts, TunedModel
from ftswift.models.vision import Vision
from ftswift_backends.base import Backend

# Relative errors allowed in the losses and in the gradient.
FULL_PRECISION_TOLERANCES = (2e-5, 2e-3)
HALF_PRECISION_TOLERANCES = (3e-2, 0.3)
WATCHED_PARAMETERS = 4
SMALLER_SAVINGS = {
    "label_logits": "logits for every token",
    "label_mlp": "the last MLP for every token",
    "fused_lora": "PEFT's own LoRA layers",
    "fused_layers": "the model's own decoder layers",
}


@dataclass(frozen=True)
class Verdict:
    parts: Parts | None
    """None when not even re-cut padded batches give the model's own loss."""
    notes: tuple[str, ...] = ()
    """Each saving that is off, and why."""


@dataclass(frozen=True)
class _Outcome:
    losses: Tensor
    """Each label's, then the mean that the model reports."""
    gradient: Tensor


def choose_parts(model: nn.Module, backend: Backend, vision: Vision | None = None) -> Verdict:
    """Of sharded weights only the loss is checked: a gradient would reach the engine's own buffers."""
    with _undisturbed(model), torch.set_grad_enabled(not backend.splits_weights):
        check = _Check(model, vision)
        if check.fault:
            return Verdict(None, (check.fault,))
        obstacle = anatomy.why_not_packable(model)
        kernels = () if obstacle else kernels_for(anatomy.base_of(model).device)
        notes = [f"no packing or shared prefixes: {obstacle}"] if obstacle else []
        parts, savings = Parts(head_runs_once=backend.head_runs_once), dict(SMALLER_SAVINGS)
        if backend.head_runs_once:
            instead, _ = savings.pop("fused_lora"), savings.pop("fused_layers")
            notes.append(f"all labels' logits at once, and {instead}: {backend.name} gathers weights at each call")
        switches: dict[str, Any] = dict.fromkeys(savings, True)
        switches["fused_layers"] = bool(kernels) and "fused_layers" in savings
        everything = replace(parts, kernel=next(iter(kernels), None), **switches)
        if check.why_wrong(everything) is None:
            return Verdict(everything, tuple(notes))

        if fault := check.why_wrong(parts):
            return Verdict(None, (f"the model cannot take re-cut batches ({fault})",))
        for kernel in kernels:
            if (fault := check.why_wrong(replace(parts, kernel=kernel))) is None:
                parts = replace(parts, kernel=kernel)
                break
            notes.append(f"no packing or shared prefixes with the {kernel.__name__} kernel: {fault}")
        for saving, instead in savings.items():
            if saving == "fused_layers" and not (parts.kernel and parts.fused_lora):
                continue
            switch: dict[str, Any] = {saving: True}
            if fault := check.why_wrong(replace(parts, **switch)):
                notes.append(f"{instead}: {fault}")
            else:
                parts = replace(parts, **switch)
        return Verdict(parts, tuple(notes))


class _Check:
    def __init__(self, model: nn.Module, vision: Vision | None) -> None:
        self._model, self._vision = model, vision
        self._base = anatomy.base_of(model)
        self._batch = {name: rows.to(self._base.device) for name, rows in _trial_batch(self._base, vision).items()}
        self._watched = _watched_parameters(model) if torch.is_grad_enabled() else []
        half = self._base.dtype != torch.float32 or torch.is_autocast_enabled(self._base.device.type)
        half |= any(getattr(layer, "compute_dtype", None) not in (None, torch.float32) for layer in model.modules())
        rounds_products = self._base.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
        self._tolerances = HALF_PRECISION_TOLERANCES if half or rounds_products else FULL_PRECISION_TOLERANCES
        self.fault: str | None = None
        self._names_other_losses = False
        try:
            self._plain = self._run_plain()
            if self._names_other_losses or self._adds_to_loss_in_training():
                self.fault = "the model computes a loss of its own"
        except Exception as error:  # noqa: BLE001 - the real batch will show whether the model works at all
            self.fault = f"the model rejects a plain batch of tokens ({one_line(error, 100)})"

    def why_wrong(self, parts: Parts) -> str | None:
        try:
            tuned = self._run_tuned(parts)
        except Exception as error:  # noqa: BLE001 - an unknown architecture can fail in any way
            return one_line(error, 100)
        pairs = {
            "loss": (tuned.losses, self._plain.losses),
            "gradient": (tuned.gradient, self._plain.gradient),
        }
        for (name, (ours, theirs)), tolerance in zip(pairs.items(), self._tolerances, strict=True):
            if not (ours - theirs).norm() <= tolerance * theirs.norm():
                return f"the self-check found another {name}"
        return None

    @torch.no_grad()
    def _adds_to_loss_in_training(self) -> bool:
        """The rest of the check runs without dropout, so it would miss a term that only training has."""
        self._model.train()
        try:
            each, mean = self._plain_losses()
        finally:
            self._model.eval()
        return bool((mean - each.mean()).abs() > self._tolerances[0] * each.mean())

    def _run_plain(self) -> _Outcome:
        return self._outcome(*self._plain_losses())

    def _plain_losses(self) -> tuple[Tensor, Tensor]:
        output = self._model(**self._batch, use_cache=False)
        self._names_other_losses = anatomy.may_have_own_loss(output)
        logits, labels = output.logits.detach(), self._batch["labels"].to(output.logits.device)
        if not self._base.config.is_encoder_decoder:
            logits, labels = logits[:, :-1], labels[:, 1:]
        labelled = labels != IGNORED
        each = nn.functional.cross_entropy(logits[labelled].float(), labels[labelled], reduction="none")
        return each, output.loss.to(each.device)

    def _run_tuned(self, parts: Parts) -> _Outcome:
        tuned = TunedModel(self._model, parts, vision=self._vision)
        (micro_batch,) = tuned.cut(self._batch, Limits(sys.maxsize, sys.maxsize))
        with tuned.engaged(micro_batch):
            loss = tuned(micro_batch)
            in_row_order = loss.each[micro_batch.label_rows.argsort(stable=True)]
            return self._outcome(in_row_order, loss.total / len(loss.each))

    def _outcome(self, each: Tensor, mean: Tensor) -> _Outcome:
        gradients = torch.autograd.grad(mean, self._watched, materialize_grads=True) if self._watched else ()
        flat = [gradient.flatten().float().cpu() for gradient in gradients]
        # The mean is weighted like all the labels together, so that a small extra loss term shows.
        losses = torch.cat([each.cpu(), mean.detach().float().cpu().reshape(1) * len(each) ** 0.5])
        return _Outcome(losses, torch.cat([torch.zeros(1), *flat]))


def _trial_batch(base: Any, vision: Vision | None) -> dict[str, Tensor]:
    """Rows of uneven length; two share a prefix."""
    vocabulary = anatomy.table_shape(base)[0]
    # The middle of a vocabulary holds ordinary tokens; its ends hold special ones and padding.
    tokens = torch.randint(vocabulary // 4, vocabulary // 2, (26,), generator=torch.Generator().manual_seed(0)).tolist()
    rows = [tokens[:11], tokens[:6] + tokens[11:18], tokens[18:]]
    if base.config.is_encoder_decoder:
        return PaddingCollator(0)([Example(input_ids=row, labels=row[4:]) for row in rows])
    examples = [Example(input_ids=row, labels=[IGNORED] * 2 + row[2:]) for row in rows]
    if vision is None:
        return PaddingCollator(0)(examples)
    ids, images = vision.blank
    examples[-1]["input_ids"][1:1], examples[-1]["labels"][1:1] = ids, [IGNORED] * len(ids)
    return vision.completed(PaddingCollator(0)(examples), images)


def _watched_parameters(model: nn.Module) -> list[nn.Parameter]:
    """A few from each end, none of them large: a second copy of every gradient might not fit."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    small = [parameter for parameter in trainable if parameter.numel() <= 2**22] or trainable[-1:]
    return small[:WATCHED_PARAMETERS] + small[WATCHED_PARAMETERS:][-WATCHED_PARAMETERS:]


@contextmanager
def _undisturbed(model: nn.Module) -> Iterator[None]:
    """Dropout off; afterwards, the modes and the random state as they were."""
    modes = {module: module.training for module in model.modules()}
    gpus = list({parameter.device for parameter in model.parameters() if parameter.is_cuda})
    model.eval()
    try:
        with torch.random.fork_rng(devices=gpus):
            yield
    finally:
        for module, training in modes.items():
            module.training = training
