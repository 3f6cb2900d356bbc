"""Computes metrics on many resamples of the same rows, from numbers that are worked out once for each row."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ftswift.evaluation.predictions import Prediction

Metrics = dict[str, float | None]
"""Values by metric name. A value is None where there was nothing to average."""
MetricFunction = Callable[[Sequence[Prediction]], Metrics]
Statistic = Callable[[np.ndarray], Metrics]
"""Returns the metrics of the rows at these indices, which may repeat."""


def ratios(by_row: Sequence[Mapping[str, tuple[float, float]]]) -> Statistic:
    """Returns the statistic of metrics that are a sum over a sum, given each row's numerator and denominator."""
    names = list(by_row[0])
    table = np.array([[row[name] for name in names] for row in by_row], dtype=float).reshape(len(by_row), -1)

    def statistic(indices: np.ndarray) -> Metrics:
        sums = (np.bincount(indices, minlength=len(table)) @ table).reshape(-1, 2).tolist()
        return {name: total / count if count else None for name, (total, count) in zip(names, sums, strict=True)}

    return statistic


def row_means(metric: MetricFunction, predictions: Sequence[Prediction]) -> Statistic:
    """Returns the statistic of a metric that is a mean over rows."""
    return ratios([{name: (value or 0.0, 1) for name, value in metric([row]).items()} for row in predictions])


def recomputed(metric: MetricFunction, predictions: Sequence[Prediction]) -> Statistic:
    """Returns the statistic of a metric of which nothing is known, by calling it on each resample."""
    return lambda indices: metric([predictions[index] for index in indices.tolist()])
