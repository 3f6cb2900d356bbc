"""Scores responses that should each be one of a set of labels, with scikit-learn."""

import re
import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np

from ftswift.evaluation.predictions import Prediction
from ftswift.evaluation.resampling import Metrics, Statistic
from ftswift.utils.errors import require_extra

NO_LABEL = -1
LISTED_ANSWERS = 20
LABEL_FIGURES = ("precision", "recall", "f1", "support")
LIST_SEPARATOR, ITEM_MARKS = re.compile(r"[,;:|\n]"), " \t-*.\"'`[]"


class Classification:
    """A response counts as a label only if it is exactly one. Any other is wrong, and lowers no label's precision."""

    def __init__(self, labels: Iterable[str]) -> None:
        self.labels = sorted(set(labels))
        self._ids = {label: index for index, label in enumerate(self.labels)}

    def encode(self, predictions: Sequence[Prediction]) -> tuple[np.ndarray, np.ndarray]:
        """Returns the references and the responses as indices into `labels`, with `NO_LABEL` for anything else."""
        pairs = (prediction.compared for prediction in predictions)
        predicted, true = np.array([[self._ids.get(text, NO_LABEL) for text in pair] for pair in pairs]).T
        return true, predicted

    def score(self, predictions: Sequence[Prediction]) -> Metrics:
        """Returns the accuracy, the mean F1 of the labels that the references have, and the share of non-labels."""
        true, predicted = self.encode(predictions)
        return {
            "accuracy": float(_sklearn("accuracy_score", true, predicted)),
            "macro_f1": float(
                _sklearn("f1_score", true, predicted, labels=np.unique(true), average="macro", zero_division=0)
            ),
            "label_unparsable": float((predicted == NO_LABEL).mean()),
        }

    def resample(self, predictions: Sequence[Prediction]) -> Statistic:
        """Returns `score` for resamples, from counts: scikit-learn spends milliseconds on checking each call."""
        all_true, all_predicted = self.encode(predictions)

        def count(ids: np.ndarray) -> np.ndarray:
            return np.bincount(ids[ids != NO_LABEL], minlength=len(self.labels))

        def statistic(indices: np.ndarray) -> Metrics:
            true, predicted = all_true[indices], all_predicted[indices]
            hits, support, answered = count(true[true == predicted]), count(true), count(predicted)
            return {
                "accuracy": float((true == predicted).mean()),
                "macro_f1": float((2 * hits[support > 0] / (support + answered)[support > 0]).mean()),
                "label_unparsable": float((predicted == NO_LABEL).mean()),
            }

        return statistic

    def breakdown(self, predictions: Sequence[Prediction]) -> dict[str, Any]:
        """Returns each label's figures, and the commonest responses that are no label, with their counts."""
        true, predicted = self.encode(predictions)
        ids = np.arange(len(self.labels))
        columns = _sklearn("precision_recall_fscore_support", true, predicted, labels=ids, zero_division=0)
        by_label = zip(self.labels, *(column.tolist() for column in columns), strict=True)
        others = Counter(row.response_text for row, id_ in zip(predictions, predicted, strict=True) if id_ == NO_LABEL)
        return {
            "labels": {label: dict(zip(LABEL_FIGURES, figures, strict=True)) for label, *figures in by_label},
            "not_labels": dict(others.most_common(LISTED_ANSWERS)),
        }

    def confusions(self, predictions: Sequence[Prediction]) -> Counter[tuple[str, str | None]]:
        """Counts the rows by their reference and their response, which is None if it is no label."""
        pairs = (prediction.compared for prediction in predictions)
        return Counter((reference, response if response in self._ids else None) for response, reference in pairs)


def listed_labels(prompts: Iterable[str], references: Collection[str]) -> set[str]:
    """Returns the labels that a system prompt lists. A small test set lacks many, and they are no less valid for that.

    A prompt counts if most references are items of it. An item of more words than any reference is an instruction.
    """
    most_words, labels = max((len(reference.split()) for reference in references), default=0), set()
    for prompt in prompts:
        items = {item.strip(ITEM_MARKS) for item in LIST_SEPARATOR.split(prompt)}
        if len(items.intersection(references)) > max(len(references) / 2, 1):
            labels |= {item for item in items if 0 < len(item.split()) <= most_words}
    return labels


def _sklearn(function: str, *args: Any, **kwargs: Any) -> Any:
    require_extra("sklearn", "metrics", "--eval_metrics classification", distribution="scikit-learn")
    from sklearn import metrics

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The number of unique classes")  # many labels on few rows are no mistake
        return getattr(metrics, function)(*args, **kwargs)
