"""Scores GUI grounding: whether a predicted click lands in its target box."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Self

from ftswift.evaluation.number_parsing import last_vector, named_point
from ftswift.evaluation.predictions import Prediction
from ftswift.utils.errors import InputError


@dataclass(frozen=True)
class Click:
    """A click is a target box and the predicted point, which is None if the response has none."""

    box: Sequence[float]
    """Left, top, right, bottom."""
    point: tuple[float, float] | None

    @classmethod
    def from_prediction(cls, prediction: Prediction) -> Self:
        """Parses the click in a prediction. A response that is a box clicks its centre."""
        box = [*map(float, prediction.question.extras.get("box") or last_vector(prediction.label_text, [4]) or ())]
        if len(box) != 4 or box[0] > box[2] or box[1] > box[3]:
            raise InputError(
                f'{prediction.question.origin} has no target for a click. Add "box": [left, top, right, bottom].'
            )
        coordinates = named_point(prediction.response_text) or last_vector(prediction.response_text, [2, 4])
        return cls(box, (fmean(coordinates[0::2]), fmean(coordinates[1::2])) if coordinates else None)

    @property
    def hits(self) -> bool:
        """Whether the point is inside the box, edges included."""
        left, top, right, bottom = self.box
        return self.point is not None and left <= self.point[0] <= right and top <= self.point[1] <= bottom


def grounding(predictions: Sequence[Prediction]) -> dict[str, float | None]:
    """Returns the fraction of clicks that hit their box, and the fraction of responses without a point."""
    clicks = list(map(Click.from_prediction, predictions))
    return {
        "grounding_accuracy": fmean(click.hits for click in clicks),
        "grounding_unparsable": fmean(click.point is None for click in clicks),
    }
