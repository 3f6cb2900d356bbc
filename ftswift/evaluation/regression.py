"""Scores the values that a regression head predicts."""

import json
from collections.abc import Sequence

import numpy as np

from ftswift.evaluation.predictions import Prediction
from ftswift.evaluation.resampling import Metrics
from ftswift.utils.errors import InputError


def regression(predictions: Sequence[Prediction]) -> Metrics:
    """Returns the mean squared error and the mean absolute error."""
    if any(row.conversation is not None or row.question.rejected is not None for row in predictions):
        raise InputError("--eval_metrics regression is for a classifier that predicts values; leave it out.")
    errors = np.array(
        [np.subtract(json.loads(row.response or row.label), json.loads(row.label)) for row in predictions]
    )
    return {"mse": float(np.square(errors).mean()), "mae": float(np.abs(errors).mean())}
