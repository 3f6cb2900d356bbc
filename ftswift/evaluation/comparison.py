"""Compares two models on the same rows: each metric's difference with its interval, and the rows that changed."""

import logging
import math
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from ftswift.evaluation.evaluator import GenerationEvaluator, PredictionSet
from ftswift.evaluation.metrics import LOSS, MetricError
from ftswift.evaluation.predictions import Prediction, json_line
from ftswift.evaluation.resampling import Metrics, Statistic
from ftswift.utils.durable_writes import write_text_atomically
from ftswift.utils.errors import InputError

logger = logging.getLogger(__name__)

CONFIDENCE = 0.95
DIFFERENCE_FIGURES = ("baseline", "difference", "low", "high")


def compare(
    evaluator: GenerationEvaluator, new: PredictionSet, old: PredictionSet, folder: Path, *, resamples: int, seed: int
) -> dict[str, Any]:
    """Compares `new` with `old` on the rows that both answered, and writes `fixed.jsonl` and `broken.jsonl`."""
    shared = {row.number for row in new.all} & {row.number for row in old.all}
    if not shared:
        raise InputError("The model and the baseline can answer none of the same rows; fix those named above.")
    new, old = (each.with_predictions(row for row in each.all if row.number in shared) for each in (new, old))
    old_jobs = {(prefix, metric.score): rows for prefix, metric, rows in evaluator.jobs(old)}
    metrics: dict[str, Metrics] = {}
    for prefix, metric, rows in evaluator.jobs(new):
        if (old_rows := old_jobs.get((prefix, metric.score))) is None:
            continue
        if metric is LOSS and not prefix and list(map(_labels, rows)) != list(map(_labels, old_rows)):
            logger.warning("The two models' losses are over different tokens, so their difference says little.")
        figures = paired_bootstrap(metric.resample(rows), metric.resample(old_rows), len(rows), resamples, seed)
        metrics |= {prefix + name: values for name, values in figures.items()}
    changed: dict[str, list[str]] = {"fixed": [], "broken": []}
    for row, before in zip(evaluator.as_rows(new), evaluator.as_rows(old), strict=True):
        if row["correct"] != before["correct"]:
            baseline = {name: before[name] for name in ("response", "loss")}
            changed["fixed" if row["correct"] else "broken"].append(json_line(row | {"baseline": baseline}))
    for kind, lines in changed.items():
        write_text_atomically(folder / f"{kind}.jsonl", "".join(lines))
    counts = {kind: len(lines) for kind, lines in changed.items()}
    return {"rows": len(shared), **counts, "confidence": CONFIDENCE, "resamples": resamples, "metrics": metrics}


def paired_bootstrap(new: Statistic, old: Statistic, rows: int, resamples: int, seed: int) -> dict[str, Metrics]:
    """Returns each metric's `DIFFERENCE_FIGURES`: its old value, new minus old, and that difference's interval.

    The interval is the percentile one (Efron, 1979). Each resample draws rows with replacement, the same for both
    models. A metric that has no value on over half of the resamples gets no interval.
    """
    random, everything, draws = np.random.default_rng(seed), np.arange(rows), defaultdict(list)
    baseline = old(everything)
    differences = _subtract(new(everything), baseline)
    for _ in range(resamples):
        indices = random.integers(rows, size=rows)
        try:
            drawn = _subtract(new(indices), old(indices))
        except MetricError:
            continue  # a user's metric may need rows that this resample lacks, such as both classes
        for name, difference in drawn.items():
            draws[name].append(difference)
    figures = {}
    for name in baseline:
        tails = [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2]
        interval = np.quantile(draws[name], tails).tolist() if 2 * len(draws[name]) >= resamples else [None, None]
        figures[name] = dict(zip(DIFFERENCE_FIGURES, [baseline[name], differences.get(name), *interval], strict=True))
    return figures


def log_comparison(comparison: dict[str, Any], baseline: str) -> None:
    """Logs a line for each metric, and how many rows changed."""
    logger.info(
        "Against %s, on %d rows: %d fixed and %d broken.",
        *(baseline, comparison["rows"], comparison["fixed"], comparison["broken"]),
    )
    width = max(map(len, comparison["metrics"]))
    for name, figures in comparison["metrics"].items():
        before, difference, low, high = (figures[figure] for figure in DIFFERENCE_FIGURES)
        if difference is not None:
            interval = "" if low is None else f", {CONFIDENCE:.0%} interval {low:+.4f} to {high:+.4f}"
            logger.info(
                "  %s  %.4f -> %.4f (%+.4f%s)", name.ljust(width), before, before + difference, difference, interval
            )


def _subtract(new: Metrics, old: Metrics) -> dict[str, float]:
    pairs = {name: (value, old.get(name)) for name, value in new.items()}
    differences = {name: one - other for name, (one, other) in pairs.items() if one is not None and other is not None}
    return {name: difference for name, difference in differences.items() if math.isfinite(difference)}


def _labels(row: Prediction) -> int:
    return row.loss.labels if row.loss else 0
