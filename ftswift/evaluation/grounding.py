"""Whether a predicted click lands in its target."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Self

from ftswift.evaluation.number_parsing import last_vector, named_point
from ftswift.evaluation.predictions import Prediction
from ftswift.utils.errors import InputError


@dataclass(frozen=True)
class Click:
    box: Sequence[float]
    """Left, top, right, bottom."""
    point: tuple[float, float] | None

    @classmethod
    def of(cls, prediction: Prediction) -> Self:
        """An answer that is a box clicks its centre."""
        box = [*map(float, prediction.question.extras.get("box") or last_vector(prediction.wanted, [4]) or ())]
        if len(box) != 4 or box[0] > box[2] or box[1] > box[3]:
            raise InputError(
                f'{prediction.question.origin} has no target for a click. Add "box": [left, top, right, bottom].'
            )
        said = named_point(prediction.said) or last_vector(prediction.said, [2, 4])
        return cls(box, (fmean(said[0::2]), fmean(said[1::2])) if said else None)

    @property
    def hits(self) -> bool:
        left, top, right, bottom = self.box
        return self.point is not None and left <= self.point[0] <= right and top <= self.point[1] <= bottom


def grounding(predictions: Sequence[Prediction]) -> dict[str, float | None]:
    clicks = list(map(Click.of, predictions))
    return {
        "grounding_accuracy": fmean(click.hits for click in clicks),
        "grounding_unparsable": fmean(click.point is None for click in clicks),
    }
