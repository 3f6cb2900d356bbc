"""Collective calls between the processes of a run.

They use a gloo group of their own, so they wait for no device, and a Python object needs no tensor on one.
"""

import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar, cast

Value = TypeVar("Value")

RELAYED = "relayed_from_rank"
"""The attribute that marks an error as a copy of another rank's."""


@dataclass(frozen=True)
class Ranks:
    """The processes of a run. Every rank must call each method, in the same order; in one process they cost nothing."""

    size: int = 1
    rank: int = 0
    local_rank: int = 0
    timeout: int = 1800
    channel: int = 0
    """Calls on different channels are independent, so each thread needs its own."""

    @property
    def is_main_process(self) -> bool:
        """Whether this is rank 0, which logs, saves and pushes."""
        return self.rank == 0

    @property
    def node(self) -> int:
        """The first rank on this machine."""
        return self.rank - self.local_rank

    def for_background_thread(self) -> "Ranks":
        """Returns the same ranks for one other thread to use. Call it in the main thread, which creates the group."""
        ranks = replace(self, channel=self.channel + 1)
        if self.size > 1:
            _gloo_group(_distributed().group.WORLD, ranks.timeout, ranks.channel)
        return ranks

    def all_gather(self, value: Value) -> list[Value]:
        """Returns every rank's value, on every rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        _distributed().all_gather_object(values, value, group=self._group)
        return values

    def first_of(self, value: Value | None) -> Value | None:
        """Returns, on every rank, the value of the lowest rank that has one."""
        return next((gathered for gathered in self.all_gather(value) if gathered is not None), None)

    def gather_to_main(self, value: Value) -> list[Value]:
        """Returns every rank's value in the main process, and an empty list elsewhere."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        _distributed().gather_object(value, values if self.is_main_process else None, dst=0, group=self._group)
        return values if self.is_main_process else []

    def broadcast(self, value: Value) -> Value:
        """Returns the main process's value, on every rank."""
        if self.size == 1:
            return value
        objects = [value if self.is_main_process else None]
        _distributed().broadcast_object_list(objects, src=0, group=self._group)
        return value if self.is_main_process else cast(Value, objects[0])

    @contextmanager
    def together(self) -> Iterator[None]:
        """Raises on all ranks an error that the block raises on any. The block must not wait for other ranks."""
        try:
            yield
        except Exception as error:
            self.all_gather(_picklable(error) if self.size > 1 else None)
            raise
        for rank, relayed in enumerate(self.all_gather(cast(Exception | None, None))):
            if relayed is not None:
                setattr(relayed, RELAYED, rank)
                raise relayed

    def on_main_process(self, work: Callable[[], Value]) -> Value:
        """Runs `work` in the main process only, and gives its result or its error to every rank."""
        with self.together():
            result = work() if self.is_main_process else None
        return cast(Value, self.broadcast(result))

    def main_process_first(self, work: Callable[[], Value]) -> Value:
        """Runs `work` in the main process, then on each machine's first rank, then on the rest.

        So one process fills a cache, and the others read it.
        """
        own_turn = 0 if self.is_main_process else 1 if self.local_rank == 0 else 2
        for turn in range(3):
            with self.together():
                if turn == own_turn:
                    result = work()
        return result

    @property
    def _group(self) -> Any:
        return _gloo_group(_distributed().group.WORLD, self.timeout, self.channel)


def _distributed() -> Any:
    import torch.distributed

    return torch.distributed


@cache
def _gloo_group(world: Any, timeout: int, channel: int) -> Any:
    return _distributed().new_group(backend="gloo", timeout=timedelta(seconds=timeout))


def _picklable(error: Exception) -> Exception:
    try:
        return pickle.loads(pickle.dumps(error))
    except (pickle.PickleError, TypeError, AttributeError):
        return RuntimeError(f"{type(error).__name__}: {error}")
