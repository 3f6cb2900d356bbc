"""From the names in `--eval_metrics` to figures."""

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
"""None where there was nothing to take a mean over."""
Metric = Callable[[Sequence[Prediction]], Metrics]

ERRORS = ("loss", "mae", "unparsable", "error")


@dataclass
class EvalResults:
    metrics: Metrics = field(default_factory=dict)
    rows: dict[str, int] = field(default_factory=dict)
    """How many each figure is over."""

    def add(self, figures: Mapping[str, float | None], rows: int) -> None:
        self.metrics |= figures
        self.rows |= dict.fromkeys(figures, rows)

    def __or__(self, other: "EvalResults") -> "EvalResults":
        return EvalResults(self.metrics | other.metrics, self.rows | other.rows)

    def as_dict(self) -> dict[str, Any]:
        return {**self.metrics, "rows": self.rows}


def find_metric(name: str, actions: ActionParser) -> Metric:
    known: dict[str, Metric] = {"exact_match": exact_match, "rouge": rouge, "bleu": bleu}
    known |= {"action": actions.score, "grounding": grounding}
    if ":" in name:
        return partial(_call, name, _imported(name))
    if name not in known:
        raise InputError(f"--eval_metrics has {name!r}; choose from {', '.join(known)}, or give module:function.")
    return known[name]


def should_rise(figure: str) -> bool:
    return not set(figure.split("_")) & set(ERRORS)


def _imported(name: str) -> Callable[..., Any]:
    """As under `python -m`, a module in the working folder is found."""
    sys.path.append(here := str(Path.cwd()))
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError, SyntaxError) as error:
        raise InputError(f"--eval_metrics {name} cannot be imported: {one_line(error)}. Check the name.") from error
    finally:
        sys.path.reverse()
        sys.path.remove(here)
        sys.path.reverse()


def _call(name: str, function: Callable[..., Any], predictions: Sequence[Prediction]) -> Metrics:
    try:
        result = function([each.said for each in predictions], [each.wanted for each in predictions])
        named = result if isinstance(result, Mapping) else {name.rpartition(":")[2]: result}
        figures = {str(key): float(value) for key, value in named.items()}
    except Exception as error:
        raise MetricError(
            f"--eval_metrics {name} failed: {type(error).__name__}: {one_line(error)}. It must take lists of "
            "responses and labels, and return a number or a dict of numbers."
        ) from error
    return {key: value if math.isfinite(value) else None for key, value in figures.items()}


class MetricError(FtswiftError):
    """A user's own metric failed."""
