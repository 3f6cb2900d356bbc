"""Resolves the names in `--eval_metrics` to functions, and collects their results."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from ftswift.arguments.functions import resolve_function
from ftswift.evaluation.actions import ActionParser
from ftswift.evaluation.classification import Classification
from ftswift.evaluation.grounding import grounding
from ftswift.evaluation.predictions import Prediction, RowLoss
from ftswift.evaluation.regression import regression
from ftswift.evaluation.resampling import MetricFunction, Metrics, Statistic, ratios, recomputed, row_means
from ftswift.evaluation.text_metrics import bleu, exact_match, resample_bleu, rouge
from ftswift.utils.errors import FtswiftError, InputError, one_line


@dataclass(frozen=True)
class Metric:
    """One name in `--eval_metrics`: how to score rows, and how to score resamples of them for an interval."""

    score: MetricFunction
    resample: Callable[[Sequence[Prediction]], Statistic]


@dataclass
class EvalResults:
    """The metrics of one evaluation, with the number of rows that each covers."""

    metrics: Metrics = field(default_factory=dict)
    rows: dict[str, int] = field(default_factory=dict)
    breakdown: dict[str, Any] = field(default_factory=dict)
    """For classification, `labels` and `not_labels`."""

    def add(self, metrics: Mapping[str, float | None], rows: int) -> None:
        """Adds metrics that were computed over `rows` rows."""
        self.metrics |= metrics
        self.rows |= dict.fromkeys(metrics, rows)

    def as_dict(self) -> dict[str, Any]:
        """Returns the metrics and their row counts, as `metrics.json` holds them."""
        return {**self.metrics, "rows": self.rows, **self.breakdown}


def find_metric(name: str, actions: ActionParser, classification: Classification) -> Metric:
    """Returns the built-in metric of this name, the user's function, or their `module:function` once imported."""
    if ":" in name:
        function = resolve_function(name, "eval_metrics")
        score = partial(_call_user_metric, name, function)
        return Metric(score, partial(recomputed, score))
    known = {
        "exact_match": Metric(exact_match, partial(row_means, exact_match)),
        "classification": Metric(classification.score, classification.resample),
        "regression": Metric(regression, partial(row_means, regression)),
        "rouge": Metric(rouge, partial(row_means, rouge)),
        "bleu": Metric(bleu, resample_bleu),
        "action": Metric(actions.score, actions.resample),
        "grounding": Metric(grounding, partial(row_means, grounding)),
    }
    if name not in known:
        raise InputError(f"--eval_metrics has {name!r}; choose from {', '.join(known)}, or give module:function.")
    return known[name]


def _resample_loss(predictions: Sequence[Prediction]) -> Statistic:
    losses = (prediction.loss or RowLoss(0.0, 0, 0) for prediction in predictions)
    return ratios([{"loss": (loss.total, loss.labels), "acc": (loss.correct, loss.labels)} for loss in losses])


def _score_loss(predictions: Sequence[Prediction]) -> Metrics:
    return _resample_loss(predictions)(np.arange(len(predictions)))


LOSS = Metric(_score_loss, _resample_loss)
"""The mean loss and accuracy over all label tokens."""


def _call_user_metric(name: str, function: Callable[..., Any], predictions: Sequence[Prediction]) -> Metrics:
    try:
        result = function(
            [prediction.response_text for prediction in predictions],
            [prediction.label_text for prediction in predictions],
        )
        named = result if isinstance(result, Mapping) else {name.rpartition(":")[2]: result}
        metrics = {str(key): float(value) for key, value in named.items()}
    except Exception as error:
        raise MetricError(
            f"--eval_metrics {name} failed: {type(error).__name__}: {one_line(error)}. It must take lists of "
            "responses and labels, and return a number or a dict of numbers."
        ) from error
    return {key: value if math.isfinite(value) else None for key, value in metrics.items()}


class MetricError(FtswiftError):
    """A user's own metric failed."""
