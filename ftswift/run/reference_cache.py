"""The cache of the reference's log-probabilities, which lets a DPO or KTO run do without a second model."""

import base64
import logging
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm
from typing_extensions import override

from ftswift.data.collation import Item, as_group
from ftswift.data.templates.pair_examples import REFERENCE_KEY
from ftswift.objectives.base import Policy
from ftswift.objectives.batch import StepBatch
from ftswift.objectives.reference import FrozenReference, Reference, ReferenceObjective
from ftswift.trainer.samplers import ShardingCollator
from ftswift_backends.ranks import Ranks

logger = logging.getLogger(__name__)

ROWS_IN_GROUP = 2
GROUPS_AT_ONCE = 32

Logprobs = Callable[[StepBatch], Tensor]


class CachedReference(Reference):
    """Computes each group's reference log-probabilities once. Checkpoints hold them, so a resume needs no reference.

    `frozen` computes a group that was not precomputed, when it is first met.
    """

    def __init__(self, objective: ReferenceObjective, ranks: Ranks, *, is_stream: bool) -> None:
        super().__init__(objective)
        self._ranks, self._is_stream = ranks, is_stream
        self._places: dict[int, int] = {}
        self._keys, self._logps = array("q"), array("f")
        self.frozen = FrozenReference()
        self.on_begin: Callable[[Policy], None] | None = None

    @override
    def begin_training(self, policy: Policy) -> None:
        self.frozen.begin_training(policy)
        if self.on_begin is not None:
            self.on_begin(policy)

    @override
    def logps(self, batch: StepBatch, policy: Policy) -> Tensor:
        keys: list[int] = batch[REFERENCE_KEY].tolist()
        is_new = torch.tensor([key not in self._places for key in keys]) & batch.label_mask.any(1)
        logps = torch.zeros(len(batch))
        if any(self._ranks.all_gather(bool(is_new.any()))):
            logps = self._compute(batch.with_labels_only_in(is_new), partial(self.frozen, policy=policy))
            if not (self._is_stream and batch.training):  # its cache would grow without end
                self._store(batch, logps, is_new)
        for row, key in enumerate(keys):
            if key in self._places:
                logps[row] = self._logps[self._places[key] + row % ROWS_IN_GROUP]
        return logps

    def lacks_any(self, datasets: Sequence[Iterable[Item]]) -> bool:
        """Tells whether a group of these data sets is not in the cache."""
        return next(self._uncached(datasets), None) is not None

    def precompute(
        self, logprobs: Logprobs, datasets: Sequence[Any], collate: Callable[[Sequence[Item]], Any], *, causal: bool
    ) -> None:
        """Caches every group of the data sets, from the reference's `logprobs`. The ranks share the work."""
        ranks, items = self._ranks, self._uncached(datasets)
        collate_share = ShardingCollator(collate, ranks.rank, ranks.size, None)
        total, hidden = sum(map(len, datasets)), None if ranks.is_main_process else True
        logger.info("Computing the reference's log-probabilities of %d rows.", total)
        with tqdm(total=total, desc="Reference", unit="row", delay=2, leave=False, disable=hidden) as bar:
            while chunk := list(islice(items, GROUPS_AT_ONCE * ranks.size)):
                batch = StepBatch.from_collated(collate_share(chunk), causal=causal, training=False)
                self._store(batch, self._compute(batch, logprobs), batch.label_mask.any(1))
                bar.update(len(chunk))

    @override
    def state_dict(self) -> dict[str, Any]:
        columns = {"keys": np.asarray(self._keys, "<i8"), "logps": np.asarray(self._logps, "<f4")}
        return {name: base64.b64encode(values.tobytes()).decode() for name, values in columns.items()}

    @override
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        keys, logps = (
            np.frombuffer(base64.b64decode(state[n]), kind) for n, kind in (("keys", "<i8"), ("logps", "<f4"))
        )
        self._add(zip(keys.tolist(), logps.reshape(-1, ROWS_IN_GROUP).tolist(), strict=True))

    def _compute(self, batch: StepBatch, logprobs: Logprobs) -> Tensor:
        return self._objective.answer_logps(logprobs(batch), batch)

    def _store(self, batch: StepBatch, logps: Tensor, is_new: Tensor) -> None:
        """Every rank stores every rank's groups, since the next epoch deals them out anew."""
        keys = batch[REFERENCE_KEY][is_new][::ROWS_IN_GROUP].tolist()
        own = list(zip(keys, logps[is_new].view(-1, ROWS_IN_GROUP).tolist(), strict=True))
        self._add(chain.from_iterable(self._ranks.all_gather(own)))

    def _add(self, groups: Iterable[tuple[int, list[float]]]) -> None:
        for key, logps in groups:
            if key not in self._places:
                self._places[key] = len(self._logps)
                self._keys.append(key)
                self._logps.extend(logps)

    def _uncached(self, datasets: Sequence[Iterable[Item]]) -> Iterator[Item]:
        return (item for item in chain(*datasets) if as_group(item)[0]["columns"][REFERENCE_KEY] not in self._places)
