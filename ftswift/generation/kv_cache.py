"""A key-value cache that appends in place. transformers' own copies all of itself for each new token."""

from typing import Any

from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

SPARE_TOKENS = 64


class AppendingLayer(DynamicLayer):
    """Its keys and values are the filled part of longer buffers."""

    keys: Tensor
    values: Tensor
    _buffers: tuple[Tensor, ...] = ()
    _capacity = 0

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """Appends the new states, and returns all."""
        start, new = self.get_seq_length(), (key_states, value_states)
        if not start:
            return super().update(key_states, value_states, *args, **kwargs)
        end = start + key_states.shape[2]
        # Selecting or repeating rows replaces the keys.
        if not (self._buffers and self.keys.data_ptr() == self._buffers[0].data_ptr() and end <= self._capacity):
            self._capacity = end + SPARE_TOKENS
            self._buffers = tuple(_with_room(each, self._capacity) for each in (self.keys, self.values))
        for buffer, states in zip(self._buffers, new, strict=True):
            buffer[:, :, start:end] = states
        self.keys, self.values = (buffer[:, :, :end] for buffer in self._buffers)
        return self.keys, self.values


def appending_cache(config: Any) -> Any:
    """Returns an empty cache for a model whose layers all have full attention."""
    cache = DynamicCache(config=config)
    cache.layers = [AppendingLayer() for _ in cache.layers]
    return cache


def _with_room(states: Tensor, capacity: int) -> Tensor:
    buffer = states.new_empty(*states.shape[:2], capacity, states.shape[3])
    buffer[:, :, : states.shape[2]] = states
    return buffer
