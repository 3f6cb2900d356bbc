"""A frozen teacher for distillation, whose logits are computed only when a chunk of the student's needs them."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ftswift.fast.tuned_model import capture_head_input
from ftswift.models import introspection
from ftswift.objectives.batch import StepBatch

TOKENS_AT_ONCE = 2048


@dataclass(frozen=True)
class FrozenTeacher:
    """Keeps the states before the LM head, which are a vocabulary's size smaller than the logits."""

    model: Any
    autocast: Callable[[], AbstractContextManager[Any]]

    @torch.no_grad()
    def hidden_states(self, batch: StepBatch) -> list[Tensor]:
        """Returns, for each row, the (labels, hidden size) states that predict its labels."""
        head, device, states = introspection.unwrap_peft(self.model).get_output_embeddings(), self.model.device, []
        # A student with more padding rows may sample one of them.
        tokens = batch["input_ids"].clamp(max=introspection.embedding_shape(self.model)[0] - 1)
        size = max(TOKENS_AT_ONCE // batch["input_ids"].shape[1], 1)
        for ids, mask, labelled in zip(
            *(each.split(size) for each in (tokens, batch["attention_mask"], batch.label_mask)), strict=True
        ):
            width = int(mask.sum(1).max())
            with self.autocast(), capture_head_input(head) as captured:
                self.model(
                    input_ids=ids[:, :width].to(device), attention_mask=mask[:, :width].to(device), use_cache=False
                )
            (hidden,) = captured
            states += [row[:-1][at[1:width].to(row.device)] for row, at in zip(hidden, labelled, strict=True)]
        return states

    @torch.no_grad()
    def logits(self, hidden_states: Tensor) -> Tensor:
        """Applies the LM head, and any scaling or soft cap after it."""
        base = introspection.unwrap_peft(self.model)
        with self.autocast():
            logits = base.get_output_embeddings()(hidden_states)
        return introspection.postprocess_logits(logits, base.config.get_text_config())
