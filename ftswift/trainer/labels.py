"""Counting a batch's labels, and how many of them a model got right."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor, nn
from transformers import PreTrainedModel

from ftswift.data.templates.encoder import IGNORE_INDEX
from ftswift_backends.ranks import Ranks


@dataclass
class TokenStats:
    """Sums over labels. They stay on the device until they are read."""

    loss: Any = 0.0
    labels: int = 0
    correct: Any = 0
    scored: Any = 0

    def add_loss(self, mean: Tensor, labels: int) -> None:
        if labels:
            self.loss = self.loss + mean.detach().float() * labels
            self.labels += labels

    def add_hits(self, correct: Any, scored: Any) -> None:
        self.correct, self.scored = self.correct + correct, self.scored + scored

    def add(self, other: Self) -> None:
        self.loss, self.labels = self.loss + other.loss, self.labels + other.labels
        self.add_hits(other.correct, other.scored)

    def pooled(self, ranks: Ranks) -> Self:
        """Over all ranks, and read from the device."""
        total = type(self)()
        for sums in ranks.all_gather((float(self.loss), self.labels, int(self.correct), int(self.scored))):
            total.add(type(self)(*sums))
        return total

    def means(self, prefix: str = "") -> dict[str, float]:
        ratios = {"loss": (self.loss, self.labels), "acc": (self.correct, self.scored)}
        return {prefix + name: float(total) / float(count) for name, (total, count) in ratios.items() if count}


@dataclass(frozen=True)
class LabelCounter:
    names: tuple[str, ...]
    causal: bool

    @classmethod
    def of(cls, model: nn.Module, label_names: list[str]) -> Self:
        generators = (m for m in model.modules() if isinstance(m, PreTrainedModel) and m.can_generate())
        language_model = next(generators, None)
        return cls(tuple(label_names), language_model is not None and not language_model.config.is_encoder_decoder)

    def scored(self, batch: Any) -> Tensor | None:
        """None when the batch has several kinds of label, since no one count then fits its loss."""
        present = [batch[name] for name in self.names if name in batch] if isinstance(batch, Mapping) else []
        if len(present) != 1 or not isinstance(labels := present[0], Tensor):
            return None
        one_for_each_token = labels.ndim == 2 and labels.shape == getattr(batch.get("input_ids"), "shape", None)
        if not (self.causal and one_for_each_token) or labels.is_floating_point():
            return labels
        # Position i predicts label i + 1, so the first label is never scored.
        return batch["shift_labels"] if "shift_labels" in batch else labels[:, 1:]

    def count(self, batch: Any) -> int | None:
        labels = self.scored(batch)
        return None if labels is None else int((labels != IGNORE_INDEX).sum())

    def with_only_first_rows(self, batch: Any, count: Callable[[int], int]) -> Any:
        """The batch without the labels of its later rows. `count` is given how many it has."""
        if self.scored(batch) is None or "labels" not in batch:
            return batch
        masked = {name: batch[name].clone() for name in ("labels", "shift_labels") if name in batch}
        for labels in masked.values():
            labels[max(count(len(labels)), 0) :] = IGNORE_INDEX
        return {**batch, **masked}

    @contextmanager
    def scoring(self, model: nn.Module, batch: Any, tally: TokenStats) -> Iterator[None]:
        """Reads accuracy off the first forward pass, whoever's `compute_loss` makes it."""
        labels, hits = self.scored(batch), []

        def score(_: nn.Module, inputs: Any, output: Any) -> None:
            nonlocal labels
            logits = output.get("logits") if isinstance(output, Mapping) else output
            if labels is not None and not labels.is_floating_point() and isinstance(logits, Tensor):
                guesses = logits.detach().argmax(-1)
                if self.causal and guesses.ndim == labels.ndim == 2 and guesses.shape[1] == labels.shape[1] + 1:
                    guesses = guesses[:, :-1]
                if guesses.shape == labels.shape:
                    hits.append(((guesses == labels.to(guesses.device)).sum(), (labels != IGNORE_INDEX).sum()))
            labels = None

        with model.register_forward_hook(score):
            yield
        for correct, scored in hits:  # afterwards, or XLA would compile the pass again for each state of the sums
            tally.add_hits(correct, scored)
