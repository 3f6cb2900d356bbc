"""Packed attention as one of transformers' attention implementations."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from ftswift import compat
from ftswift.fast.kernels import Kernel, Scoring
from ftswift.fast.packing import Layout

IMPLEMENTATION = "ftswift_packed"
# What some models hand their attention function, and no kernel of ours applies.
UNHANDLED_INPUTS = ("s_aux", "position_bias", "alibi", "head_mask")


class PackedCall:
    """Travels from the model's forward pass to each layer, as the keyword `ftswift_packed`.

    Not a dataclass: FSDP would copy one at each layer, and lose what its layout has cached."""

    def __init__(self, layout: Layout, kernel: Kernel) -> None:
        self.layout, self.kernel = layout, kernel


@dataclass(frozen=True)
class _Reach:
    """Stands where a layer's mask would. Taken from the mask builder, because that is where plain
    attention gets its window: not every model also names it in the attention call."""

    window: int | None


@contextmanager
def packed_attention(config: Any) -> Iterator[None]:
    """Switch one model over. Outside this block it saves and generates as if ftswift were absent."""
    AttentionInterface.register(IMPLEMENTATION, attend)
    AttentionMaskInterface.register(IMPLEMENTATION, _describe_mask)
    with compat.meanwhile(config, "_attn_implementation_internal", IMPLEMENTATION):
        yield


def _describe_mask(*, local_size: int | None = None, **_: Any) -> _Reach:
    return _Reach(local_size)


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    *,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    ftswift_packed: PackedCall | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if ftswift_packed is None or not isinstance(attention_mask, _Reach):
        raise NotImplementedError("its layers do not pass keywords and masks on to their attention")
    if unhandled := [name for name in UNHANDLED_INPUTS if others.get(name) is not None]:
        raise NotImplementedError(f"its attention uses {unhandled[0]}")
    layout, window = ftswift_packed.layout, attention_mask.window
    scoring = Scoring(
        scale=query.shape[-1] ** -0.5 if scaling is None else scaling,
        window=window if window and window < layout.longest_row else None,
        softcap=softcap,
        dropout=dropout,
    )
    # Under autocast, rotary embedding leaves queries and keys in fp32.
    output = ftswift_packed.kernel(query.to(value.dtype), key.to(value.dtype), value, layout, scoring)
    return output.transpose(1, 2).contiguous(), None
