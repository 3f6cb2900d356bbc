"""All that one evaluation by generation asks, scores and writes. Checked without torch, before any model loads."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ftswift.arguments.scoring import ScoringOptions
from ftswift.checkpoint.durable import replace_text
from ftswift.checkpoint.names import METRICS_FILE, PREDICTIONS_FILE
from ftswift.data.conversation import Conversation
from ftswift.errors import InputError
from ftswift.evaluation.actions import ActionReader
from ftswift.evaluation.metrics import Figures, MetricError, find_metric
from ftswift.evaluation.predictions import Answerer, Prediction
from ftswift.evaluation.trajectories import episodes_of

TRIAL_ROWS = 8


@dataclass(frozen=True)
class Answers:
    by_file: dict[str, list[Prediction]]
    by_episode: dict[str, list[Prediction]]

    @property
    def rows(self) -> list[Prediction]:
        return [each for rows in self.by_file.values() for each in rows]

    @property
    def steps(self) -> list[Prediction]:
        return [each for steps in self.by_episode.values() for each in steps]


class Assessment:
    def __init__(
        self, options: ScoringOptions, files: Mapping[str, Iterable[Conversation]], steps: Iterable[Conversation]
    ) -> None:
        self._actions = ActionReader(options.action_dim, options.action_terminator)
        self._metrics = {name: find_metric(name, self._actions) for name in options.eval_metrics}
        by_file = {name: list(map(Prediction.asking, rows)) for name, rows in files.items()}
        self._asked = Answers(by_file, episodes_of(steps, options.hist_len))
        self.figure_names = self._try_on_true_answers()

    @property
    def questions(self) -> list[Conversation]:
        return [each.question for each in self._asked.rows + self._asked.steps]

    def answer(self, answerer: Answerer) -> Answers:
        answered = iter(answerer(self._asked.rows + self._asked.steps))
        by_file, by_episode = (
            {name: [next(answered) for _ in asked] for name, asked in part.items()}
            for part in (self._asked.by_file, self._asked.by_episode)
        )
        return Answers(by_file, by_episode)

    def score(self, answers: Answers) -> Figures:
        """Over all rows; with several files, also over each, as `<file>_<figure>`."""
        scopes = {"": answers.rows} if answers.by_file else {}
        if len(answers.by_file) > 1:
            scopes |= {f"{name}_": rows for name, rows in answers.by_file.items()}
        figures = {
            scope + name: value
            for scope, rows in scopes.items()
            for metric in self._metrics.values()
            for name, value in metric(rows).items()
        }
        of_episodes = self._actions.score(answers.steps) if answers.by_episode else {}
        return figures | {f"trajectory_{name}": value for name, value in of_episodes.items()}

    def write_answers(self, answers: Answers, folder: Path) -> None:
        from ftswift.evaluation import pictures

        folder.mkdir(parents=True, exist_ok=True)
        rows = [{"dataset": name, **each.as_row()} for name, rows in answers.by_file.items() for each in rows]
        lines = (json.dumps(row, ensure_ascii=False) + "\n" for row in rows + [step.as_row() for step in answers.steps])
        replace_text(folder / PREDICTIONS_FILE, "".join(lines))
        if "grounding" in self._metrics and answers.rows:
            pictures.plot_clicks(answers.rows, folder / "grounding.png")
        for number, (name, steps) in enumerate(answers.by_episode.items(), start=1):
            title = "_".join(["trajectory", str(number), *re.findall(r"[A-Za-z0-9]+", name)])[:80]
            pictures.plot_episode(steps, self._actions, folder / f"{title}.png")

    def _try_on_true_answers(self) -> list[str]:
        """Finds a row that cannot be scored, a missing library and a faulty metric, and learns the figures' names."""
        for name in self._metrics.keys() & {"action", "grounding"} if self._asked.by_file else ():
            self._metrics[name](self._asked.rows)
        by_file = {name: _answered_truly(rows[:TRIAL_ROWS]) for name, rows in self._asked.by_file.items()}
        try:
            return list(self.score(Answers(by_file, self._asked.by_episode)))
        except MetricError as error:
            raise InputError(str(error)) from error


def write_figures(figures: Figures, folder: Path) -> None:
    replace_text(folder / METRICS_FILE, json.dumps(figures, indent=2) + "\n")


def _answered_truly(asked: Sequence[Prediction]) -> list[Prediction]:
    return [replace(each, response=each.label) for each in asked]
