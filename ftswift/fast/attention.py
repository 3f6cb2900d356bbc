"""Registers packed attention as one of transformers' attention implementations."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from ftswift.fast.kernels.attention import AttentionKernel, AttentionParams
from ftswift.fast.packing import Layout
from ftswift.utils import compat

IMPLEMENTATION = "ftswift_packed"
# Inputs that some models pass to their attention function and that no kernel of ours applies, with their plain names.
UNSUPPORTED_INPUTS = {
    "position_bias": "a position bias",
    "alibi": "ALiBi",
    "head_mask": "a head mask",
}
OWN_MASK_REASON = "this model builds its own attention mask"


class UnsupportedAttentionError(NotImplementedError):
    """The model's attention cannot be packed. The message is a reason that the self-check shows to the user."""


class PackedCall:
    """The layout and kernel that the model's forward pass hands to each layer, as the keyword `ftswift_packed`.

    It is not a dataclass because FSDP would copy one at each layer, and lose what the layout has cached.
    """

    def __init__(self, layout: Layout, kernel: AttentionKernel) -> None:
        self.layout, self.kernel = layout, kernel


@dataclass(frozen=True)
class MaskPlaceholder:
    """Takes the place of a layer's attention mask, and carries only its sliding window.

    The window comes from the mask builder, as it does for plain attention: not every model passes it to attention too.
    """

    window: int | None

    def __getitem__(self, index: Any) -> "MaskPlaceholder":
        """Allows a slice that keeps everything, which Gemma 4 takes before its layers that share keys."""
        if not all(isinstance(part, slice) and not part.start and part.stop is part.step is None for part in index):
            raise UnsupportedAttentionError(OWN_MASK_REASON)
        return self


@contextmanager
def packed_attention(config: Any) -> Iterator[None]:
    """Switches one model to packed attention. Outside the block, it saves and generates as a stock model."""
    AttentionInterface.register(IMPLEMENTATION, attend)
    AttentionMaskInterface.register(IMPLEMENTATION, _describe_mask)
    with compat.override_attr(config, "_attn_implementation_internal", IMPLEMENTATION):
        yield


def _describe_mask(*, local_size: int | None = None, **_: Any) -> MaskPlaceholder:
    return MaskPlaceholder(local_size)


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
    s_aux: Tensor | None = None,
    ftswift_packed: PackedCall | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Computes packed attention: inputs are (1, heads, tokens, head size), and the output (1, tokens, heads, size)."""
    if ftswift_packed is None:
        raise UnsupportedAttentionError("this model's layers do not pass extra arguments on to their attention")
    if unsupported := [name for name in UNSUPPORTED_INPUTS if kwargs.get(name) is not None]:
        raise UnsupportedAttentionError(f"this model uses {UNSUPPORTED_INPUTS[unsupported[0]]}")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    params = attention_params(ftswift_packed, attention_mask, scale=scale, softcap=softcap, dropout=dropout)
    params = replace(params, sinks=s_aux)
    # Under autocast, rotary embedding leaves queries and keys in fp32.
    query, key, value = (tensor.squeeze(0).transpose(0, 1).to(value.dtype) for tensor in (query, key, value))
    output = ftswift_packed.kernel.for_inputs(query, value, params).attend(
        query, key, value, ftswift_packed.layout, params
    )
    return output.unsqueeze(0).contiguous(), None


def attention_params(
    call: PackedCall, mask: Any, *, scale: float, softcap: float | None = None, dropout: float = 0.0
) -> AttentionParams:
    """Builds a layer's `AttentionParams`, leaving out a sliding window that no row is long enough to reach."""
    if not isinstance(mask, MaskPlaceholder):
        raise UnsupportedAttentionError(OWN_MASK_REASON)
    window = mask.window if mask.window and mask.window < call.layout.longest_row else None
    return AttentionParams(scale=scale, window=window, softcap=softcap, dropout=dropout)
