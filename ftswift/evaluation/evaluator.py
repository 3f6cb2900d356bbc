"""All that one evaluation by generation asks, scores and writes. Checked without torch, before any model loads."""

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
from ftswift.evaluation.metrics import EvalResults, Metric, MetricError, find_metric, should_rise
from ftswift.evaluation.predictions import DistributedPredictor, Prediction
from ftswift.evaluation.trajectories import group_episodes
from ftswift.storage.file_names import METRICS_FILE, PREDICTIONS_FILE
from ftswift.utils.durable_writes import write_text_atomically
from ftswift.utils.errors import InputError

if TYPE_CHECKING:
    from ftswift.generation.generator import Generator

logger = logging.getLogger(__name__)

TRIAL_ROWS = 8
RESERVED = ("loss", "acc", "rows")


@dataclass(frozen=True)
class PredictionSet:
    by_file: dict[str, list[Prediction]]
    by_episode: dict[str, list[Prediction]]

    @property
    def rows(self) -> list[Prediction]:
        return [each for rows in self.by_file.values() for each in rows]

    @property
    def steps(self) -> list[Prediction]:
        return [each for steps in self.by_episode.values() for each in steps]


class GenerationEvaluator:
    def __init__(
        self,
        options: MetricOptions,
        files: Mapping[str, Iterable[Conversation]],
        steps: Sequence[Iterable[Conversation]],
    ) -> None:
        self._actions = ActionParser(options.action_dim, options.action_terminator)
        self._metrics = {name: find_metric(name, self._actions) for name in options.eval_metrics}
        by_file = {name: list(map(Prediction.asking, rows)) for name, rows in files.items()}
        self._has_several_files = len(files) > 1
        self._asked = PredictionSet(by_file, group_episodes(steps, options.hist_len))
        self.greater_is_better = self._try_on_true_answers()
        """For each figure's name, whether more is better."""

    @property
    def pending(self) -> list[Prediction]:
        return self._asked.rows + self._asked.steps

    @property
    def references(self) -> list[str]:
        """Every reference answer, with its reasoning."""
        return [each.full_label for each in self.pending]

    @property
    def questions(self) -> list[Conversation]:
        return [each.question for each in self.pending]

    def match_output_format(self, generator: "Generator") -> None:
        """So that its answers and the true ones are in the same form."""
        generator.keep_special_tokens_in(each.label for each in self.pending)
        by_file = {
            name: [each.with_rendered_calls(generator.render_tool_calls) for each in asked]
            for name, asked in self._asked.by_file.items()
        }
        self._asked = replace(self._asked, by_file=by_file)

    def check_questions(self, check: Callable[[Conversation], object], *, skip_bad_rows: bool) -> None:
        """`check` raises for one that the model cannot be asked."""

        def is_sound(asked: Prediction) -> bool:
            try:
                check(asked.question)
            except InputError as fault:
                if not skip_bad_rows:
                    raise
                logger.warning("Not answered: %s", fault)
                return False
            return True

        by_file, by_episode = (
            {name: sound for name, asked in part.items() if (sound := list(filter(is_sound, asked)))}
            for part in (self._asked.by_file, self._asked.by_episode)
        )
        if not (by_file or by_episode):
            raise InputError("None of the rows to score can be answered; mend those named above.")
        self._asked = PredictionSet(by_file, by_episode)

    def predict(self, answerer: DistributedPredictor) -> PredictionSet:
        answered = iter(answerer(self._asked.rows + self._asked.steps))
        by_file, by_episode = (
            {name: [next(answered) for _ in asked] for name, asked in part.items()}
            for part in (self._asked.by_file, self._asked.by_episode)
        )
        return PredictionSet(by_file, by_episode)

    def score(self, answers: PredictionSet, on_failure: Callable[[MetricError], None] | None = None) -> EvalResults:
        """Over all rows; with several files, also over each, as `<file>_<figure>`."""
        scores = EvalResults()
        for scope, metric, rows in self._jobs(answers):
            try:
                scores.add({scope + name: value for name, value in metric(rows).items()}, len(rows))
            except MetricError as error:
                if on_failure is None:
                    raise
                on_failure(error)
        return scores

    def write_predictions(self, answers: PredictionSet, folder: Path) -> None:
        from ftswift.evaluation import plots

        folder.mkdir(parents=True, exist_ok=True)
        rows = [{"dataset": name, **each.as_row()} for name, rows in answers.by_file.items() for each in rows]
        lines = (json.dumps(row, ensure_ascii=False) + "\n" for row in rows + [step.as_row() for step in answers.steps])
        write_text_atomically(folder / PREDICTIONS_FILE, "".join(lines))
        if "grounding" in self._metrics and answers.rows:
            plots.plot_clicks(answers.rows, folder / "grounding.png")
        for number, (name, steps) in enumerate(answers.by_episode.items(), start=1):
            title = "_".join(["trajectory", str(number), *re.findall(r"[A-Za-z0-9]+", name)])[:80]
            plots.plot_episode(steps, self._actions, folder / f"{title}.png")

    def _jobs(self, answers: PredictionSet) -> list[tuple[str, Metric, list[Prediction]]]:
        scopes = {"": answers.rows} if answers.by_file else {}
        if self._has_several_files:
            scopes |= {f"{name}_": rows for name, rows in answers.by_file.items()}
        jobs = [(scope, metric, rows) for scope, rows in scopes.items() for metric in self._metrics.values()]
        return jobs + ([("trajectory_", self._actions.score, answers.steps)] if answers.by_episode else [])

    def _try_on_true_answers(self) -> dict[str, bool]:
        """Finds a row that cannot be scored, a missing library and a faulty metric, and learns the figures' names."""
        for name in self._metrics.keys() & {"action", "grounding"} if self._asked.by_file else ():
            self._metrics[name](self._asked.rows)
        by_file = {name: _answered_truly(rows[:TRIAL_ROWS]) for name, rows in self._asked.by_file.items()}
        rising: dict[str, bool] = {}
        try:
            for scope, metric, rows in self._jobs(PredictionSet(by_file, self._asked.by_episode)):
                for name in metric(rows):
                    if name in RESERVED or scope + name in rising:
                        raise InputError(f"--eval_metrics gives a second figure named {name!r}; rename yours.")
                    rising[scope + name] = should_rise(name)
        except MetricError as error:
            raise InputError(str(error)) from error
        return rising


def write_results(scores: EvalResults, folder: Path) -> None:
    write_text_atomically(folder / METRICS_FILE, json.dumps(scores.as_dict(), indent=2) + "\n")


def _answered_truly(asked: Sequence[Prediction]) -> list[Prediction]:
    return [replace(each, response=each.label) for each in asked]
