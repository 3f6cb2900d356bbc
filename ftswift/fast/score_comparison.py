"""The self-check's comparison for a sequence classifier, which has scores where a language model has losses."""

from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus
from typing_extensions import override

from ftswift.data.constants import IGNORE_INDEX
from ftswift.fast.batching import MicroBatch
from ftswift.fast.loss import LabelLoss
from ftswift.fast.path_comparison import PathComparison
from ftswift.fast.tuned_model import Optimizations, TunedModel


class ScoreComparison(PathComparison):
    """Compares the head's output at many positions, as a logistic loss, whose relative error is well defined."""

    @override
    def _run_plain(self) -> tuple[Tensor, Tensor, Any]:
        inputs, found = {name: value for name, value in self._batch.items() if name != "labels"}, []
        with self._base.score.register_forward_hook(lambda _, __, output: found.append(output)):
            pooled = self._model(**inputs, use_cache=False).logits
        (scores,), ids = found, inputs["input_ids"].to(pooled.device)
        is_token = ids != self._base.config.get_text_config().pad_token_id
        last = (is_token * torch.arange(ids.shape[1], device=ids.device)).argmax(1)
        if not torch.equal(pooled, scores[torch.arange(len(ids)), last]):
            raise NotImplementedError("The model does not score a row by its last token.")
        scores = scores[self._batch["labels"].to(scores.device) != IGNORE_INDEX]
        return scores.detach(), scores.new_zeros(len(scores)), SimpleNamespace(loss=self._losses(scores).mean())

    @override
    def _losses(self, logits: Tensor) -> Tensor:
        return softplus(logits.float()).mean(1)

    @override
    def _tuned_losses(self, tuned: TunedModel, micro_batch: MicroBatch) -> LabelLoss:
        result = tuned(micro_batch, per_token_grad=True)
        losses = self._losses(result.per_token)
        return replace(result, total=losses.sum(), per_token=losses.detach())

    @override
    def _check_loss(self, optimizations: Optimizations) -> None:
        """A classifier's loss runs no kernel of ours."""
