"""Evaluates by generation: collects the prompts, scores the responses and writes the results. Imports no torch."""

import json
import logging
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from ftswift.arguments.evaluation import MetricOptions
from ftswift.data.conversation import Conversation
from ftswift.evaluation.actions import ActionParser
from ftswift.evaluation.metrics import EvalResults, MetricError, MetricFunction, find_metric, is_greater_better
from ftswift.evaluation.predictions import DistributedPredictor, Prediction
from ftswift.evaluation.trajectories import group_episodes
from ftswift.storage.file_names import METRICS_FILE, PREDICTIONS_FILE
from ftswift.utils.durable_writes import write_text_atomically
from ftswift.utils.errors import InputError

if TYPE_CHECKING:
    from ftswift.generation.generator import Generator

logger = logging.getLogger(__name__)

TRIAL_ROWS = 8
RESERVED_NAMES = ("loss", "acc", "rows")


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


class GenerationEvaluator:
    """Scores a model's generated responses, for both `ftswift eval` and validation during training.

    When it is built, before any model loads, it scores the reference answers against themselves. That finds rows that
    cannot be scored and faulty metrics, and tells which metrics may choose the best checkpoint.
    """

    def __init__(
        self,
        options: MetricOptions,
        files: Mapping[str, Iterable[Conversation]],
        steps: Sequence[Iterable[Conversation]],
    ) -> None:
        self._actions = ActionParser(options.action_dim, options.action_terminator)
        self._metrics = {name: find_metric(name, self._actions) for name in options.eval_metrics}
        by_file = {name: list(map(Prediction.from_conversation, rows)) for name, rows in files.items()}
        self._has_several_files = len(files) > 1
        self._pending = PredictionSet(by_file, group_episodes(steps, options.hist_len))
        self.greater_is_better = self._score_references()
        """Whether a higher value is better, by metric name."""

    @property
    def pending(self) -> list[Prediction]:
        """Every prediction to make, still without its response."""
        return self._pending.rows + self._pending.steps

    @property
    def references(self) -> list[str]:
        """Every reference answer, with its reasoning."""
        return [prediction.full_label for prediction in self.pending]

    @property
    def questions(self) -> list[Conversation]:
        """The conversations that the model is to answer."""
        return [prediction.question for prediction in self.pending]

    def match_output_format(self, generator: "Generator") -> None:
        """Puts the generator's responses and the references into one format, in special tokens and tool calls."""
        generator.keep_special_tokens_in(prediction.label for prediction in self.pending)
        by_file = {
            name: [prediction.with_rendered_calls(generator.render_tool_calls) for prediction in pending]
            for name, pending in self._pending.by_file.items()
        }
        self._pending = replace(self._pending, by_file=by_file)

    def check_questions(self, check: Callable[[Conversation], object], *, skip_bad_rows: bool) -> None:
        """Calls `check` on each question.

        One for which it raises is dropped with `skip_bad_rows`, and is an error without.
        """

        def is_valid(prediction: Prediction) -> bool:
            try:
                check(prediction.question)
            except InputError as error:
                if not skip_bad_rows:
                    raise
                logger.warning("Not answered: %s", error)
                return False
            return True

        by_file, by_episode = (
            {name: valid for name, predictions in part.items() if (valid := list(filter(is_valid, predictions)))}
            for part in (self._pending.by_file, self._pending.by_episode)
        )
        if not (by_file or by_episode):
            raise InputError("None of the rows to score can be answered; fix those named above.")
        self._pending = PredictionSet(by_file, by_episode)

    def predict(self, predictor: DistributedPredictor) -> PredictionSet:
        """Generates a response to every question."""
        answered = iter(predictor(self._pending.rows + self._pending.steps))
        by_file, by_episode = (
            {name: [next(answered) for _ in pending] for name, pending in part.items()}
            for part in (self._pending.by_file, self._pending.by_episode)
        )
        return PredictionSet(by_file, by_episode)

    def score(self, predictions: PredictionSet, on_failure: Callable[[MetricError], None] | None = None) -> EvalResults:
        """Computes each metric over all rows and, with several files, over each as `<file>_<metric>`.

        A user's metric that fails is passed to `on_failure`, or raised without one.
        """
        results = EvalResults()
        for prefix, metric, rows in self._jobs(predictions):
            try:
                results.add({prefix + name: value for name, value in metric(rows).items()}, len(rows))
            except MetricError as error:
                if on_failure is None:
                    raise
                on_failure(error)
        return results

    def write_predictions(self, predictions: PredictionSet, folder: Path) -> None:
        """Writes `predictions.jsonl`, and any plots of clicks and trajectories, into `folder`."""
        from ftswift.evaluation import plots

        folder.mkdir(parents=True, exist_ok=True)
        rows = [
            {"dataset": name, **prediction.as_row()}
            for name, rows in predictions.by_file.items()
            for prediction in rows
        ]
        lines = (
            json.dumps(row, ensure_ascii=False) + "\n" for row in rows + [step.as_row() for step in predictions.steps]
        )
        write_text_atomically(folder / PREDICTIONS_FILE, "".join(lines))
        if "grounding" in self._metrics and predictions.rows:
            plots.plot_clicks(predictions.rows, folder / "grounding.png")
        for number, (name, steps) in enumerate(predictions.by_episode.items(), start=1):
            title = "_".join(["trajectory", str(number), *re.findall(r"[A-Za-z0-9]+", name)])[:80]
            plots.plot_episode(steps, self._actions, folder / f"{title}.png")

    def _jobs(self, predictions: PredictionSet) -> list[tuple[str, MetricFunction, list[Prediction]]]:
        by_prefix = {"": predictions.rows} if predictions.by_file else {}
        if self._has_several_files:
            by_prefix |= {f"{name}_": rows for name, rows in predictions.by_file.items()}
        jobs = [(prefix, metric, rows) for prefix, rows in by_prefix.items() for metric in self._metrics.values()]
        return jobs + ([("trajectory_", self._actions.score, predictions.steps)] if predictions.by_episode else [])

    def _score_references(self) -> dict[str, bool]:
        """Scores the references, to find a row that cannot be scored, a missing library or a faulty metric.

        Returns whether greater is better, by metric name.
        """
        for name in self._metrics.keys() & {"action", "grounding"} if self._pending.by_file else ():
            self._metrics[name](self._pending.rows)
        by_file = {name: _with_reference_responses(rows[:TRIAL_ROWS]) for name, rows in self._pending.by_file.items()}
        greater_is_better: dict[str, bool] = {}
        try:
            for prefix, metric, rows in self._jobs(PredictionSet(by_file, self._pending.by_episode)):
                for name in metric(rows):
                    if name in RESERVED_NAMES or prefix + name in greater_is_better:
                        raise InputError(f"--eval_metrics gives a second metric named {name!r}; rename yours.")
                    greater_is_better[prefix + name] = is_greater_better(name)
        except MetricError as error:
            raise InputError(str(error)) from error
        return greater_is_better


def write_results(results: EvalResults, folder: Path) -> None:
    """Writes `metrics.json` into `folder`."""
    write_text_atomically(folder / METRICS_FILE, json.dumps(results.as_dict(), indent=2) + "\n")


def _with_reference_responses(pending: Sequence[Prediction]) -> list[Prediction]:
    return [replace(prediction, response=prediction.label) for prediction in pending]
