"""Checks a result against `--fail_if_worse`, `--fail_below` and `--fail_above`."""

import difflib
import math
from collections.abc import Mapping
from typing import Any

from ftswift.arguments.evaluation import ComparisonOptions
from ftswift.evaluation.classification import LABEL_FIGURES
from ftswift.evaluation.comparison import DIFFERENCE_FIGURES
from ftswift.evaluation.evaluator import GenerationEvaluator
from ftswift.utils.errors import InputError

ROUNDING = 1e-12
"""Equal means, summed in another order, may differ by this much."""


class Gate:
    """The thresholds of one evaluation. Their figures' names are checked before any model loads."""

    def __init__(self, options: ComparisonOptions, evaluator: GenerationEvaluator, *, has_loss: bool) -> None:
        self._thresholds = options.thresholds()
        main_metric, is_greater_better = next(iter(evaluator.greater_is_better.items()))
        self._compared = (main_metric, 1 if is_greater_better else -1) if options.fail_if_worse else None
        metrics = [*evaluator.greater_is_better, *evaluator.loss_names * has_loss]
        own = [*metrics, *(f"{label}.{figure}" for label in evaluator.labels for figure in LABEL_FIGURES)]
        compared = ["fixed", "broken", *(f"{name}.{figure}" for name in metrics for figure in DIFFERENCE_FIGURES)]
        for flag, name, _ in self._thresholds:
            if name in compared and name not in own and options.baseline is None:
                raise InputError(f"--{flag} {name} is a figure of a comparison; add --baseline.")
            if name not in (*own, *compared):
                nearest = difflib.get_close_matches(name, [*own, *compared], n=1)
                advice = f"Did you mean {nearest[0]}?" if nearest else f"Its metrics are {', '.join(metrics)}."
                raise InputError(f"--{flag} names {name!r}, which this evaluation does not compute. {advice}")

    @property
    def is_set(self) -> bool:
        """Whether there is anything to check."""
        return bool(self._thresholds or self._compared)

    def failures(self, result: Mapping[str, Any]) -> list[str]:
        """Returns a sentence for each threshold that the result misses. A figure without a value misses."""
        figures, failures = _figures(result), []
        for flag, name, limit in self._thresholds:
            if math.isnan(value := figures.get(name, math.nan)):
                failures.append(f"{name} has no value.")
            elif (limit - value if flag == "fail_below" else value - limit) > ROUNDING:
                failures.append(f"{name} is {value:.6g}, {flag.removeprefix('fail_')} {limit:g}.")
        if self._compared:
            name, sign = self._compared
            if math.isnan(difference := figures.get(f"{name}.difference", math.nan)):
                failures.append(f"{name} has no value to compare.")
            elif sign * difference < -ROUNDING:
                before = figures[f"{name}.baseline"]
                failures.append(f"{name} is {before + difference:.6g}, worse than the baseline's {before:.6g}.")
        return failures


def _figures(result: Mapping[str, Any]) -> dict[str, float]:
    comparison = result.get("comparison", {})
    figures = {name: result[name] for name in result["rows"]} | {
        name: comparison.get(name) for name in ("fixed", "broken")
    }
    for table in (result.get("labels", {}), comparison.get("metrics", {})):
        figures |= {f"{name}.{figure}": value for name, row in table.items() for figure, value in row.items()}
    return {name: value for name, value in figures.items() if value is not None}
