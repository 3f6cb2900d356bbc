"""Finding out whether a user's `compute_loss` is a mean over labels, by trying it on two rows, apart and together."""

from collections.abc import Callable, Sized
from itertools import combinations
from typing import Any, NamedTuple

import torch

from ftswift.utils.errors import one_line

SAMPLED_ROWS = 32
TRIED_ROWS = 4
FULL_PRECISION_TOLERANCE = 1e-4
HALF_PRECISION_TOLERANCE = 1e-2


class _RowLoss(NamedTuple):
    row: Any
    labels: int
    loss: float


def why_not_a_label_mean(
    loader: Any, batch_loss: Callable[[Any], float], count_labels: Callable[[Any], int | None], *, half_precision: bool
) -> str | None:
    """Returns None if `batch_loss` is a mean over labels, and otherwise the end of a sentence that says why not."""
    tolerance = HALF_PRECISION_TOLERANCE if half_precision else FULL_PRECISION_TOLERANCE
    try:
        return _compare(loader.dataset, loader.collate_fn, batch_loss, count_labels, tolerance)
    except Exception as error:  # noqa: BLE001 - a user's loss can fail in any way on rows that it did not expect
        return f"could not be tried on two rows (it raised {type(error).__name__}: {one_line(error, 100)})"


def _compare(
    dataset: Any,
    collate: Callable[[list[Any]], Any],
    batch_loss: Callable[[Any], float],
    count_labels: Callable[[Any], int | None],
    tolerance: float,
) -> str | None:
    if isinstance(dataset, torch.utils.data.IterableDataset) or not isinstance(dataset, Sized):
        return "cannot be tried on a stream"
    indexable: Any = dataset
    rows = [indexable[index] for index in range(0, len(dataset), -(-len(dataset) // SAMPLED_ROWS))]
    counted = [(labels, row) for row in rows if (labels := count_labels(collate([row])))]
    if not counted:
        return "has no one kind of label to count"
    counted.sort(key=lambda each: each[0])
    # The same number of calls on every rank, whatever its rows.
    chosen = [counted[(len(counted) - 1) * place // (TRIED_ROWS - 1)] for place in range(TRIED_ROWS)]
    losses = [_RowLoss(row, labels, batch_loss(collate([row]))) for labels, row in chosen]
    pair = max(combinations(losses, 2), key=lambda two: abs(_mean_by_labels(*two) - _mean_by_rows(*two)))
    together, by_labels = batch_loss(collate([each.row for each in pair])), _mean_by_labels(*pair)
    error = abs(together - by_labels)
    is_nearer_by_rows = pair[0].labels != pair[1].labels and abs(together - _mean_by_rows(*pair)) < error
    if error <= tolerance * abs(by_labels) and not is_nearer_by_rows:
        return None
    return f"is not a mean over labels (two rows give {together:.4g} together, and {by_labels:.4g} apart)"


def _mean_by_labels(first: _RowLoss, second: _RowLoss) -> float:
    return (first.loss * first.labels + second.loss * second.labels) / (first.labels + second.labels)


def _mean_by_rows(first: _RowLoss, second: _RowLoss) -> float:
    return (first.loss + second.loss) / 2
