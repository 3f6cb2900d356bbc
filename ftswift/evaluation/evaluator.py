"""Evaluates by generation: collects the prompts, scores the responses and writes the results. Imports no torch."""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any, Self

from ftswift.arguments.evaluation import MetricOptions
from ftswift.data.conversation import Conversation
from ftswift.evaluation.actions import ActionParser
from ftswift.evaluation.classification import Classification, listed_labels
from ftswift.evaluation.grounding import Click
from ftswift.evaluation.metrics import LOSS, EvalResults, Metric, MetricError, find_metric
from ftswift.evaluation.predictions import Prediction, json_line
from ftswift.evaluation.trajectories import group_episodes
from ftswift.storage.eval_results import is_greater_better
from ftswift.storage.file_names import CONFUSIONS_FILE, METRICS_FILE, PREDICTIONS_FILE
from ftswift.utils.durable_writes import write_text_atomically
from ftswift.utils.errors import InputError

TRIAL_ROWS = 8
RESERVED_NAMES = (
    *("loss", "acc", "rows", "about", "labels", "not_labels"),
    *("comparison", "fixed", "broken", "failures", "results_dir"),
)

Job = tuple[str, Metric, list[Prediction]]
"""The prefix of some metrics' names, how to compute them, and on which rows."""


@dataclass(frozen=True)
class PredictionSet:
    """The predictions of one evaluation, by validation file and by trajectory episode."""

    by_file: dict[str, list[Prediction]]
    by_episode: dict[str, list[Prediction]]

    @property
    def rows(self) -> list[Prediction]:
        """The predictions of all validation files."""
        return [prediction for rows in self.by_file.values() for prediction in rows]

    @property
    def steps(self) -> list[Prediction]:
        """The predictions of all episodes' steps."""
        return [prediction for steps in self.by_episode.values() for prediction in steps]

    @property
    def all(self) -> list[Prediction]:
        """The rows, and then the steps."""
        return self.rows + self.steps

    def with_predictions(self, predictions: Iterable[Prediction]) -> Self:
        """Returns a set of these predictions alone, each in the file or episode that has its number."""
        by_number = {prediction.number: prediction for prediction in predictions}

        def regroup(part: dict[str, list[Prediction]]) -> dict[str, list[Prediction]]:
            groups = {name: [by_number[row.number] for row in part[name] if row.number in by_number] for name in part}
            return {name: rows for name, rows in groups.items() if rows}

        return type(self)(regroup(self.by_file), regroup(self.by_episode))


class GenerationEvaluator:
    """Scores a model's responses, for both `ftswift eval` and validation during training.

    When it is built, before any model loads, it scores the reference answers against themselves. That finds rows that
    cannot be scored and faulty metrics, and tells which metrics may choose the best checkpoint.
    """

    def __init__(
        self,
        options: MetricOptions,
        files: Mapping[str, Iterable[Conversation]],
        steps: Sequence[Iterable[Conversation]],
        labels: Sequence[str] = (),
        to_prediction: Callable[[Conversation], Prediction] = Prediction.from_conversation,
    ) -> None:
        """`labels` are valid for classification, besides the references and those that a system prompt lists."""
        by_file = {name: list(map(to_prediction, rows)) for name, rows in files.items()}
        numbers = count()
        self.pending = PredictionSet(
            *(
                {name: [replace(row, number=next(numbers)) for row in rows] for name, rows in part.items()}
                for part in (by_file, group_episodes(steps, options.hist_len))
            )
        )
        """Every prediction to make, still without its response."""
        self._has_several_files = len(files) > 1
        self._classifies = "classification" in options.eval_metrics and bool(files)
        references = {row.compared[1] for row in self.pending.rows} if self._classifies else set()
        listed = listed_labels({row.question.system or "" for row in self.pending.rows}, references)
        self._classification = Classification([*references, *listed, *labels] if self._classifies else [])
        self._actions = ActionParser(options.action_dim, options.action_terminator)
        self._metrics = {name: find_metric(name, self._actions, self._classification) for name in options.eval_metrics}
        self.greater_is_better = self._score_references()
        """Whether a higher value is better, by metric name. The first is the main metric."""

    @property
    def labels(self) -> list[str]:
        """The labels, if the rows are classified."""
        return self._classification.labels

    @property
    def loss_names(self) -> list[str]:
        """The metrics that rows with a loss add."""
        return [prefix + name for prefix in self._rows_by_prefix(self.pending) for name in ("loss", "acc")]

    def jobs(self, predictions: PredictionSet) -> list[Job]:
        """Lists each metric over all rows and, with several files, over each as `<file>_<metric>`."""
        by_prefix = self._rows_by_prefix(predictions).items()
        jobs = [(prefix, LOSS, rows) for prefix, rows in by_prefix] * any(row.loss for row in predictions.rows)
        jobs += [(prefix, metric, rows) for prefix, rows in by_prefix for metric in self._metrics.values()]
        if predictions.by_episode:
            jobs.append(("trajectory_", Metric(self._actions.score, self._actions.resample), predictions.steps))
        return jobs

    def score(self, predictions: PredictionSet, on_failure: Callable[[MetricError], None] | None = None) -> EvalResults:
        """Computes the metrics. A user's metric that fails is passed to `on_failure`, or raised without one."""
        results = EvalResults()
        for prefix, metric, rows in self.jobs(predictions):
            covered = sum(row.loss is not None for row in rows) if metric is LOSS else len(rows)
            try:
                results.add({prefix + name: value for name, value in metric.score(rows).items()}, covered)
            except MetricError as error:
                if on_failure is None:
                    raise
                on_failure(error)
        if self._classifies and predictions.rows:
            results.breakdown = self._classification.breakdown(predictions.rows)
        return results

    def as_rows(self, predictions: PredictionSet) -> list[dict[str, Any]]:
        """Returns the rows of `predictions.jsonl`. Under `grounding` a hit is correct, and else an exact match."""
        rows = []
        for name, of_file in predictions.by_file.items():
            for row in of_file:
                correct = Click.from_prediction(row).hits if "grounding" in self._metrics else row.matches
                rows.append({"dataset": name, **row.as_row(correct=None if "regression" in self._metrics else correct)})
        return rows + [step.as_row(correct=step.matches) for step in predictions.steps]

    def write_predictions(self, predictions: PredictionSet, folder: Path) -> None:
        """Writes `predictions.jsonl`, and any plots of confusions, clicks and trajectories, into `folder`."""
        from ftswift.evaluation import plots

        folder.mkdir(parents=True, exist_ok=True)
        write_text_atomically(folder / PREDICTIONS_FILE, "".join(map(json_line, self.as_rows(predictions))))
        if self._classifies and predictions.rows:
            plots.plot_confusions(self._classification.confusions(predictions.rows), folder / CONFUSIONS_FILE)
        if "grounding" in self._metrics and predictions.rows:
            plots.plot_clicks(predictions.rows, folder / "grounding.png")
        for number, (name, steps) in enumerate(predictions.by_episode.items(), start=1):
            title = "_".join(["trajectory", str(number), *re.findall(r"[A-Za-z0-9]+", name)])[:80]
            plots.plot_episode(steps, self._actions, folder / f"{title}.png")

    def _rows_by_prefix(self, predictions: PredictionSet) -> dict[str, list[Prediction]]:
        by_prefix = {"": predictions.rows} if predictions.by_file else {}
        if self._has_several_files:
            by_prefix |= {f"{name}_": rows for name, rows in predictions.by_file.items()}
        return by_prefix

    def _score_references(self) -> dict[str, bool]:
        """Scores the references, to find a row that cannot be scored, a missing library or a faulty metric.

        Returns whether greater is better, by metric name.
        """
        for name in self._metrics.keys() & {"action", "grounding", "regression"} if self.pending.by_file else ():
            self._metrics[name].score(self.pending.rows)
        by_file = {name: _with_reference_responses(rows[:TRIAL_ROWS]) for name, rows in self.pending.by_file.items()}
        greater_is_better: dict[str, bool] = {}
        try:
            for prefix, metric, rows in self.jobs(PredictionSet(by_file, self.pending.by_episode)):
                for name in metric.score(rows):
                    if name in RESERVED_NAMES or prefix + name in greater_is_better:
                        raise InputError(f"--eval_metrics gives a second metric named {name!r}; rename yours.")
                    greater_is_better[prefix + name] = is_greater_better(name)
        except MetricError as error:
            raise InputError(str(error)) from error
        if not greater_is_better:
            raise InputError("--eval_metrics gives no metric; name one, such as exact_match.")
        return greater_is_better


def write_results(results: Mapping[str, Any], folder: Path) -> None:
    """Writes `metrics.json` into `folder`."""
    write_text_atomically(folder / METRICS_FILE, json.dumps(results, indent=2) + "\n")


def _with_reference_responses(pending: Sequence[Prediction]) -> list[Prediction]:
    return [replace(prediction, response=prediction.label) for prediction in pending]
