"""Ranking runs by their test scores. Only scores on the same rows are compared."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ftswift.report.run_data import RunData, read_jsonl
from ftswift.storage.eval_results import StoredResult, find_results, is_greater_better
from ftswift.storage.file_names import BASELINE_FOLDER, CONFUSIONS_FILE, PREDICTIONS_FILE
from ftswift.utils.errors import InputError

SIDE_BY_SIDE_ROWS, WORST_ROWS = 20, 10

Row = dict[str, Any]
LOSS_FLAGS = ("rlhf_type", "loss_type", "beta", "reward_funcs", "reward_model", "reward_weights", "teacher_model")


@dataclass(frozen=True)
class Entry:
    """One run's place in a ranking. Equal scores share a rank, and a run without the metric has none."""

    rank: int | None
    run: str
    step: int | None
    metrics: dict[str, float]
    result: StoredResult | None = None
    """None for a score from the run's own validation."""

    @cached_property
    def predictions(self) -> list[Row]:
        """The scored checkpoint's answers, unless their file was deleted."""
        path = self.result.folder / PREDICTIONS_FILE if self.result else None
        return read_jsonl(path) if path and path.is_file() else []

    @property
    def worst_rows(self) -> list[Row]:
        """The wrong rows whose true answers have the highest loss."""
        wrong = (row for row in self.predictions if row.get("correct") is False)
        return sorted(wrong, key=lambda row: -(row.get("loss") or 0))[:WORST_ROWS]

    @property
    def confusions(self) -> bytes | None:
        """The picture of a classifier's confusions."""
        path = self.result.folder / CONFUSIONS_FILE if self.result else None
        return path.read_bytes() if path and path.is_file() else None


@dataclass(frozen=True, kw_only=True)
class Ranking:
    """The runs that were scored on one set of rows, best first."""

    data: str
    rows: int | None
    metric: str
    entries: list[Entry]

    @property
    def metric_names(self) -> list[str]:
        """Every metric that a run has, the ranking's own first."""
        return list(dict.fromkeys([self.metric, *(name for entry in self.entries for name in entry.metrics)]))

    @cached_property
    def side_by_side(self) -> list[tuple[Row, ...]]:
        """Each run's prediction for some rows: first those that only some get right, then those answered otherwise."""
        by_run = [entry.predictions for entry in self.entries]
        rows = list(zip(*by_run, strict=True)) if len(set(map(len, by_run))) == 1 else []

        def agreement(same_row: tuple[Row, ...]) -> list[bool]:
            return [all(row.get(key) == same_row[0].get(key) for row in same_row) for key in ("correct", "response")]

        return sorted(rows, key=agreement)[:SIDE_BY_SIDE_ROWS]

    def as_dict(self) -> dict[str, Any]:
        """Returns it as JSON values."""
        runs = [
            {name: getattr(entry, name) for name in ("rank", "run", "step", "metrics")}
            | {"results_dir": entry.result and str(entry.result.folder)}
            for entry in self.entries
        ]
        return {"data": self.data, "rows": self.rows, "metric": self.metric, "runs": runs}


def rank_runs(runs: Sequence[RunData], metric: str | None) -> list[Ranking]:
    """Returns a ranking for each set of test rows, that with the most runs first; without any, by validation.

    A run's latest result on those rows counts, from any of these folders or the working one. So does one as a
    baseline, where the run has no other.
    """
    by_rows: dict[str, dict[str, StoredResult]] = {}
    found = find_results([*(run.folder for run in runs), Path()])
    for result in sorted(found, key=lambda result: result.folder.name != BASELINE_FOLDER):
        for run in runs:
            if _is_of_run(result, run):
                by_rows.setdefault(result.rows_digest, {})[run.name] = result
    groups = sorted(by_rows.values(), key=lambda group: (len(group), _latest(group).time), reverse=True)
    rankings = [_test_ranking(group, metric) for group in groups] or _validation_rankings(runs)
    if metric and not any(ranking.metric == metric for ranking in rankings):
        known = ", ".join(dict.fromkeys(name for ranking in rankings for name in ranking.metric_names))
        advice = f"Choose from {known}." if known else "Score them with ftswift eval first."
        raise InputError(f"--rank_by {metric}: no run has that score. {advice}")
    return rankings


def _is_of_run(result: StoredResult, run: RunData) -> bool:
    if run.record is not None:
        return result.run_id == run.record.run_id
    return result.checkpoint is not None and Path(result.checkpoint).is_relative_to(run.folder.resolve())


def _latest(group: dict[str, StoredResult]) -> StoredResult:
    return max(group.values(), key=lambda result: result.time)


def _test_ranking(group: dict[str, StoredResult], chosen: str | None) -> Ranking:
    latest = _latest(group)
    has_chosen = any(chosen in result.metrics for result in group.values())
    metric = chosen if chosen and has_chosen else latest.main_metric
    greater_is_better = latest.greater_is_better if metric == latest.main_metric else is_greater_better(metric)
    entries = [Entry(None, name, result.step, result.metrics, result) for name, result in group.items()]
    data = ", ".join(each.dataset for each in latest.data)
    return Ranking(data=data, rows=latest.rows, metric=metric, entries=_ranked(entries, metric, greater_is_better))


def _validation_rankings(runs: Sequence[RunData]) -> list[Ranking]:
    """Ranks the best checkpoints of the runs that share their validation rows and metric."""
    groups: dict[tuple[Any, str, bool], list[Entry]] = {}
    for run in runs:
        best = next((summary for summary in run.checkpoints if summary.best), None)
        if best and best.metric and best.metric[0] != "loss" and run.record and run.record.validation_digest:
            (name, score), direction = best.metric, run.settings.get("greater_is_better")
            # Each method's loss, margin and reward is a quantity of its own.
            method = (
                [] if name.endswith(("acc", "accuracies")) else [run.settings.get(flag) or None for flag in LOSS_FLAGS]
            )
            key = (
                (run.record.validation_digest, repr(method)),
                name,
                is_greater_better(name) if direction is None else direction,
            )
            groups.setdefault(key, []).append(Entry(None, run.name, best.step, {name: score}))
    return [
        Ranking(data="the validation rows", rows=None, metric=name, entries=_ranked(entries, name, greater_is_better))
        for (_, name, greater_is_better), entries in sorted(groups.items(), key=lambda group: -len(group[1]))
    ]


def _ranked(entries: Sequence[Entry], metric: str, greater_is_better: bool) -> list[Entry]:
    costs = [entry.metrics.get(metric, math.nan) * (-1 if greater_is_better else 1) for entry in entries]
    ranks = [None if math.isnan(cost) else 1 + sum(other < cost for other in costs) for cost in costs]
    ranked = [replace(entry, rank=rank) for entry, rank in zip(entries, ranks, strict=True)]
    return sorted(ranked, key=lambda entry: entry.rank or math.inf)
