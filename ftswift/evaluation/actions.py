"""Parses a robot's actions from a response, and measures their error against the true ones."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, repeat

import numpy as np

from ftswift.evaluation.number_parsing import last_vector
from ftswift.evaluation.predictions import Prediction
from ftswift.evaluation.resampling import Statistic, ratios
from ftswift.utils.errors import InputError

Action = list[float]

UNPARSABLE_ERROR = 2.0  # the width of the usual range, -1 to 1


@dataclass(frozen=True)
class ActionParser:
    """Parses and scores actions, each of which is `dimensions` numbers followed by `terminator`."""

    dimensions: int
    terminator: str

    def parse(self, text: str) -> list[Action | None]:
        """Returns one action or None for each terminator, so that a broken action does not shift those after it."""
        return [last_vector(part, [self.dimensions]) for part in text.split(self.terminator)[:-1]]

    def paired(self, prediction: Prediction) -> list[tuple[Action, Action | None]]:
        """Pairs each true action with the predicted one at its position, or None if that is missing or unparsable."""
        found = self.parse(prediction.label_text)
        true = [action for action in found if action is not None]
        if not true or len(true) < len(found):
            raise InputError(
                f"{prediction.question.origin}: the answer is not actions of {self.dimensions} numbers, each ending "
                f"with {self.terminator}. Check --action_dim and --action_terminator."
            )
        return list(zip(true, chain(self.parse(prediction.response_text), repeat(None)), strict=False))

    def score(self, predictions: Sequence[Prediction]) -> dict[str, float | None]:
        """Returns the mean absolute errors, overall and by dimension, and the fraction of unparsable actions."""
        pairs = [pair for prediction in predictions for pair in self.paired(prediction)]
        parsed = [np.abs(np.subtract(predicted, true)) for true, predicted in pairs if predicted is not None]
        unparsable = [np.full(self.dimensions, UNPARSABLE_ERROR)] * (len(pairs) - len(parsed))
        return {
            **self._means("action_mae", parsed + unparsable),
            **self._means("action_mae_parsed", parsed),
            "action_unparsable": len(unparsable) / len(pairs),
        }

    def resample(self, predictions: Sequence[Prediction]) -> Statistic:
        """Returns `score` for resamples of rows, each of which counts by its number of actions."""
        by_row = []
        for prediction in predictions:
            pairs = self.paired(prediction)
            parsed = sum(predicted is not None for _, predicted in pairs)
            means = self.score([prediction])
            counts = {name: parsed if name.startswith("action_mae_parsed") else len(pairs) for name in means}
            by_row.append({name: ((means[name] or 0.0) * count, count) for name, count in counts.items()})
        return ratios(by_row)

    def _means(self, name: str, errors: list[np.ndarray]) -> dict[str, float | None]:
        names = [name, *(f"{name}_dim{index}" for index in range(self.dimensions))]
        if not errors:
            return dict.fromkeys(names)
        by_dimension = np.mean(errors, axis=0)
        return dict(zip(names, map(float, [by_dimension.mean(), *by_dimension]), strict=True))
