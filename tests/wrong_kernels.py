"""Kernels of which one result is 10% too large."""

from dataclasses import replace

from ftswift.fast.kernels.attention_cpu import BlockwiseAttention
from ftswift.fast.kernels.eager import EAGER

# A kernel, and the place of the wrong one among its results.
RESULTS = [
    ("rms_norm", None),
    ("rms_norm_backward", 0),
    ("rms_norm_backward", 1),
    ("rotary", None),
    ("rotary_backward", 0),
    ("swiglu", None),
    ("swiglu_backward", 0),
    ("swiglu_backward", 1),
    ("swiglu_backward", 2),
    ("dropout", None),
    ("cross_entropy", 0),
    ("cross_entropy", 2),
]
ATTENTION_RESULTS = ["output", "query gradient", "key gradient", "value gradient"]


def _spoiled(results, place):
    if place is None:
        return 1.1 * results
    return [1.1 * each if at == place and each is not None else each for at, each in enumerate(results)]


def kernels(name, place):
    return replace(EAGER, name="wrong", **{name: lambda *inputs: _spoiled(getattr(EAGER, name)(*inputs), place)})


class Attention(BlockwiseAttention):
    name = "wrong"

    def __init__(self, result):
        self.place = ATTENTION_RESULTS.index(result)

    def forward(self, *inputs):
        return _spoiled(super().forward(*inputs), -self.place)

    def backward(self, *inputs):
        return _spoiled(super().backward(*inputs), self.place - 1)
