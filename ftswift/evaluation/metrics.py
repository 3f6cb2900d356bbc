"""Resolves the names in `--eval_metrics` to functions, and collects their results."""

import math
import pkgutil
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from ftswift.evaluation.actions import ActionParser
from ftswift.evaluation.grounding import grounding
from ftswift.evaluation.predictions import Prediction
from ftswift.evaluation.text_metrics import bleu, exact_match, rouge
from ftswift.utils.errors import FtswiftError, InputError, one_line

Metrics = dict[str, float | None]
"""Values by metric name. A value is None where there was nothing to average."""
MetricFunction = Callable[[Sequence[Prediction]], Metrics]

LOWER_IS_BETTER_WORDS = ("loss", "mae", "unparsable", "error")


@dataclass
class EvalResults:
    """The metrics of one evaluation, with the number of rows that each covers."""

    metrics: Metrics = field(default_factory=dict)
    rows: dict[str, int] = field(default_factory=dict)

    def add(self, metrics: Mapping[str, float | None], rows: int) -> None:
        """Adds metrics that were computed over `rows` rows."""
        self.metrics |= metrics
        self.rows |= dict.fromkeys(metrics, rows)

    def __or__(self, other: "EvalResults") -> "EvalResults":
        return EvalResults(self.metrics | other.metrics, self.rows | other.rows)

    def as_dict(self) -> dict[str, Any]:
        """Returns the metrics and their row counts, as `metrics.json` holds them."""
        return {**self.metrics, "rows": self.rows}


def find_metric(name: str, actions: ActionParser) -> MetricFunction:
    """Returns the built-in metric of this name, or imports the user's `module:function`."""
    known: dict[str, MetricFunction] = {"exact_match": exact_match, "rouge": rouge, "bleu": bleu}
    known |= {"action": actions.score, "grounding": grounding}
    if ":" in name:
        return partial(_call_user_metric, name, _import_function(name))
    if name not in known:
        raise InputError(f"--eval_metrics has {name!r}; choose from {', '.join(known)}, or give module:function.")
    return known[name]


def is_greater_better(name: str) -> bool:
    """Tells whether greater is better for a metric, by the words in its name."""
    return not set(name.split("_")) & set(LOWER_IS_BETTER_WORDS)


def _import_function(name: str) -> Callable[..., Any]:
    """Imports `module:function`. As under `python -m`, a module in the working folder is found."""
    sys.path.append(working_folder := str(Path.cwd()))
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError, SyntaxError) as error:
        raise InputError(f"--eval_metrics {name} cannot be imported: {one_line(error)}. Check the name.") from error
    finally:
        sys.path.reverse()
        sys.path.remove(working_folder)
        sys.path.reverse()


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
