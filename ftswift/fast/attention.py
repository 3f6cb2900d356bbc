"""Packed attention as one of transformers' attention implementations."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from ftswift.fast.kernels.attention import AttentionKernel, AttentionParams
from ftswift.fast.packing import Layout
from ftswift.utils import compat

IMPLEMENTATION = "ftswift_packed"
# What some models hand their attention function, and no kernel of ours applies.
UNHANDLED_INPUTS = ("s_aux", "position_bias", "alibi", "head_mask")


class PackedCall:
    """Travels from the model's forward pass to each layer, as the keyword `ftswift_packed`.

    Not a dataclass: FSDP would copy one at each layer, and lose what its layout has cached."""

    def __init__(self, layout: Layout, kernel: AttentionKernel) -> None:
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
    with compat.override_attr(config, "_attn_implementation_internal", IMPLEMENTATION):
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
    if ftswift_packed is None:
        raise NotImplementedError("its layers do not pass keywords on to their attention")
    if unhandled := [name for name in UNHANDLED_INPUTS if others.get(name) is not None]:
        raise NotImplementedError(f"its attention uses {unhandled[0]}")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    params = attention_params(ftswift_packed, attention_mask, scale=scale, softcap=softcap, dropout=dropout)
    # Under autocast, rotary embedding leaves queries and keys in fp32.
    query, key, value = (each.squeeze(0).transpose(0, 1).to(value.dtype) for each in (query, key, value))
    output = ftswift_packed.kernel.for_inputs(query, value, params).attend(
        query, key, value, ftswift_packed.layout, params
    )
    return output.unsqueeze(0).contiguous(), None


def attention_params(
    call: PackedCall, mask: Any, *, scale: float, softcap: float | None = None, dropout: float = 0.0
) -> AttentionParams:
    if not isinstance(mask, _Reach):
        raise NotImplementedError("this model builds its own attention mask")
    window = mask.window if mask.window and mask.window < call.layout.longest_row else None
    return AttentionParams(scale=scale, window=window, softcap=softcap, dropout=dropout)
