"""Counting a batch's labels, and measuring a model's loss and token accuracy on them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ftswift.data.collation import GROUP_IDS
from ftswift.data.constants import IGNORE_INDEX
from ftswift_backends.ranks import Ranks


@dataclass
class TokenStats:
    """Running sums for a mean loss and a token accuracy. They stay on the device until they are read."""

    loss: Any = 0.0
    loss_count: float = 0
    correct: Any = 0
    labels: Any = 0

    def add_loss(self, mean: Tensor, count: float) -> None:
        """Adds a loss that is a mean over `count` labels or groups."""
        if count:
            self.loss = self.loss + mean.detach().float() * count
            self.loss_count += count

    def add_accuracy(self, correct: Any, labels: Any) -> None:
        """Adds `labels` predictions, of which `correct` were right."""
        self.correct, self.labels = self.correct + correct, self.labels + labels

    def add(self, other: Self) -> None:
        """Adds another's sums."""
        self.loss, self.loss_count = self.loss + other.loss, self.loss_count + other.loss_count
        self.add_accuracy(other.correct, other.labels)

    def all_reduce(self, ranks: Ranks) -> Self:
        """Returns the sums over all ranks, read from the device."""
        total = type(self)()
        for sums in ranks.all_gather((float(self.loss), self.loss_count, int(self.correct), int(self.labels))):
            total.add(type(self)(*sums))
        return total

    def means(self, prefix: str = "") -> dict[str, float]:
        """Returns `loss` and `acc`, each if anything was added to it."""
        ratios = {"loss": (self.loss, self.loss_count), "acc": (self.correct, self.labels)}
        return {prefix + name: float(total) / float(count) for name, (total, count) in ratios.items() if count}


@dataclass(frozen=True)
class LabelCounter:
    """Finds the labels in any model's batch, to count them and to score the model's predictions of them."""

    names: tuple[str, ...]
    causal: bool

    @classmethod
    def for_model(cls, model: nn.Module, label_names: list[str]) -> Self:
        """Makes one that knows whether the model, behind any wrappers, is a causal language model."""
        language_models = (m for m in model.modules() if isinstance(m, PreTrainedModel) and m.can_generate())
        language_model = next(language_models, None)
        return cls(tuple(label_names), language_model is not None and not language_model.config.is_encoder_decoder)

    def targets(self, batch: Any) -> Tensor | None:
        """Returns the labels that are predicted, or None if the batch has several kinds, which no one count fits."""
        present = [batch[name] for name in self.names if name in batch] if isinstance(batch, Mapping) else []
        if len(present) != 1 or not isinstance(labels := present[0], Tensor):
            return None
        is_per_token = labels.ndim == 2 and labels.shape == getattr(batch.get("input_ids"), "shape", None)
        if not (self.causal and is_per_token) or labels.is_floating_point():
            return labels
        # Position i predicts label i + 1, so the first label is never predicted.
        return batch["shift_labels"] if "shift_labels" in batch else labels[:, 1:]

    def count(self, batch: Any) -> int | None:
        """Counts the labels that are predicted and not masked."""
        labels = self.targets(batch)
        return None if labels is None else int((labels != IGNORE_INDEX).sum())

    def mask_after(self, batch: Any, kept_items: Callable[[int], int]) -> Any:
        """Masks the labels of a batch's later rows or groups. `kept_items` is given how many the batch has."""
        if not (isinstance(batch, Mapping) and "labels" in batch) or (
            GROUP_IDS not in batch and self.targets(batch) is None
        ):
            return batch
        group_ids = torch.as_tensor(batch.get(GROUP_IDS, range(len(batch["labels"]))))
        sizes = group_ids.unique_consecutive(return_counts=True)[1].tolist()
        masked = {name: batch[name].clone() for name in ("labels", "shift_labels") if name in batch}
        for labels in masked.values():
            labels[sum(sizes[: max(kept_items(len(sizes)), 0)]) :] = IGNORE_INDEX
        return {**batch, **masked}

    @contextmanager
    def recording_accuracy(self, model: nn.Module, batch: Any, stats: TokenStats) -> Iterator[None]:
        """Adds the accuracy of the block's first forward pass to `stats`, whoever's `compute_loss` makes that pass."""
        labels, counts = self.targets(batch), []

        def score(_: nn.Module, inputs: Any, output: Any) -> None:
            nonlocal labels
            logits = output.get("logits") if isinstance(output, Mapping) else output
            if labels is not None and not labels.is_floating_point() and isinstance(logits, Tensor):
                predictions = logits.detach().argmax(-1)
                if self.causal and predictions.ndim == labels.ndim == 2 and predictions.shape[1] == labels.shape[1] + 1:
                    predictions = predictions[:, :-1]
                if predictions.shape == labels.shape:
                    correct = (predictions == labels.to(predictions.device)).sum()
                    counts.append((correct, (labels != IGNORE_INDEX).sum()))
            labels = None

        with model.register_forward_hook(score):
            yield
        for correct, total in counts:  # afterwards, or XLA would compile the pass again for each state of the sums
            stats.add_accuracy(correct, total)
