"""Finding out whether a user's `compute_loss` is a mean over labels, by trying it on two rows, apart and together."""

import logging
from collections.abc import Callable, Sized
from itertools import combinations
from typing import Any, NamedTuple

import torch

from ftswift.checkpoint.resume import rng
from ftswift.fast.self_check import eval_mode_and_forked_rng
from ftswift.trainer.figures import Figures
from ftswift.utils import compat
from ftswift.utils.errors import one_line

logger = logging.getLogger(__name__)

SAMPLED_ROWS = 32
TRIED_ROWS = 4
FULL_PRECISION_TOLERANCE = 1e-4
HALF_PRECISION_TOLERANCE = 1e-2


class _Tried(NamedTuple):
    row: Any
    labels: int
    loss: float


def is_mean_over_labels(trainer: Any, loader: Any, *, training: bool) -> bool:
    """If it is not, or cannot be tried, one line says so. The model and the random state are left as they were."""
    state = rng.get_host_rng_state()
    try:
        with (
            eval_mode_and_forked_rng(trainer.model),
            torch.no_grad(),
            compat.override_attr(trainer._meter, "figures", Figures()),
        ):
            trainer.model.training = training  # for a loss that asks; every dropout layer is off
            fault = _why_not(trainer, loader)
    except Exception as error:  # noqa: BLE001 - a user's loss can fail in any way on rows that it did not expect
        fault = f"could not be tried on two rows ({one_line(error, 100)})"
    finally:
        rng.set_host_rng_state(state)
    fault = next(filter(None, trainer._backend.ranks.all_gather(fault)), None)
    if fault:
        logger.warning("Your compute_loss %s, so batches keep transformers' own scaling.", fault)
    return fault is None


def _why_not(trainer: Any, loader: Any) -> str | None:
    data, collate = loader.dataset, loader.collate_fn
    if isinstance(data, torch.utils.data.IterableDataset) or not isinstance(data, Sized):
        return "cannot be tried on a stream"
    rows = [loader.dataset[index] for index in range(0, len(data), -(-len(data) // SAMPLED_ROWS))]
    counted = [(labels, row) for row in rows if (labels := trainer._labels.count(collate([row])))]
    if not counted:
        return "has no one kind of label to count"
    counted.sort(key=lambda each: each[0])
    # As many calls on every rank, whatever its rows.
    chosen = [counted[(len(counted) - 1) * place // (TRIED_ROWS - 1)] for place in range(TRIED_ROWS)]
    tried = [_Tried(row, labels, _loss(trainer, collate, [row])) for labels, row in chosen]
    pair = max(combinations(tried, 2), key=lambda two: abs(_mean_by_labels(*two) - _mean_by_rows(*two)))
    together, by_labels = _loss(trainer, collate, [each.row for each in pair]), _mean_by_labels(*pair)
    rounds = trainer.args.bf16 or trainer.args.fp16 or any(p.element_size() < 4 for p in trainer.model.parameters())
    tolerance = HALF_PRECISION_TOLERANCE if rounds else FULL_PRECISION_TOLERANCE
    error = abs(together - by_labels)
    is_nearer_by_rows = pair[0].labels != pair[1].labels and abs(together - _mean_by_rows(*pair)) < error
    if error <= tolerance * abs(by_labels) and not is_nearer_by_rows:
        return None
    return f"is not a mean over labels (two rows give {together:.4g} together, and {by_labels:.4g} apart)"


def _loss(trainer: Any, collate: Callable[[list[Any]], Any], rows: list[Any]) -> float:
    batch = collate(rows)
    labels = torch.tensor(trainer._labels.count(batch), device=trainer.args.device)
    with (
        trainer._counting_own_labels(),
        trainer._backend.evaluating(trainer, trainer.model_wrapped) as model,
        trainer.compute_loss_context_manager(),
    ):
        return float(trainer.compute_loss(model, trainer._prepare_inputs(batch), num_items_in_batch=labels).mean())


def _mean_by_labels(first: _Tried, second: _Tried) -> float:
    return (first.loss * first.labels + second.loss * second.labels) / (first.labels + second.labels)


def _mean_by_rows(first: _Tried, second: _Tried) -> float:
    return (first.loss + second.loss) / 2
