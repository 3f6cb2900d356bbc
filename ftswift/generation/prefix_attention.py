"""Decodes a batch with one pass over the keys of its shared prefix (cascade attention), where SDPA makes one a row."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from ftswift.models import introspection
from ftswift.utils import compat

IMPLEMENTATION = "ftswift_shared_prefix"
MIN_SAVED_KEYS = 1024
"""Fewer would not repay the second kernel and the merge."""
_prefix_length: ContextVar[int] = ContextVar("prefix_length")  # `generate` passes no unknown keyword on to attention


@contextmanager
def shared_prefix_attention(model: Any, prefix_length: int, rows: int) -> Iterator[None]:
    """Switches a model on a CPU to it, while all rows of its cache start with the same `prefix_length` tokens.

    A GPU keeps SDPA, since its decoding is bound by the number of kernels.
    """
    config = introspection.unwrap_peft(model).config
    is_sdpa = config._attn_implementation == "sdpa"  # noqa: SLF001 - no public name
    if not is_sdpa or model.device.type != "cpu" or prefix_length * (rows - 1) < MIN_SAVED_KEYS:
        yield
        return
    AttentionInterface.register(IMPLEMENTATION, _attend)
    AttentionMaskInterface.register(IMPLEMENTATION, sdpa_mask)
    _prefix_length.set(prefix_length)
    with compat.override_attr(config, "_attn_implementation_internal", IMPLEMENTATION):
        yield


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    """Takes (rows, heads, tokens, head size), and merges the prefix's result with each row's own by log-sum-exp."""
    rows, heads, new_tokens, size = query.shape
    has_extras = any(kwargs.get(name) is not None for name in ("softcap", "position_bias", "s_aux"))
    has_own_mask = attention_mask is not None and (attention_mask.dtype != torch.bool or attention_mask.shape[1] > 1)
    if new_tokens > 1 or has_extras or has_own_mask or (value.shape[-1], value.dtype) != (size, key.dtype):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)
    flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu  # noqa: SLF001 - SDPA returns no log-sum-exp
    shared, key_heads, scale = _prefix_length.get(), key.shape[1], kwargs.get("scaling")
    # The heads that share keys become the queries of one head, and for the prefix so do all rows.
    by_row = query.reshape(rows, key_heads, -1, size).to(key.dtype)
    all_rows = by_row.transpose(0, 1).reshape(1, key_heads, -1, size)
    bias = None if attention_mask is None else attention_mask[..., shared:].to(key.dtype).log()
    own, own_logsumexp = flash(by_row, key[:, :, shared:], value[:, :, shared:], attn_mask=bias, scale=scale)
    prefix, prefix_logsumexp = (
        each[0].unflatten(1, (rows, -1)).transpose(0, 1)
        for each in flash(all_rows, key[:1, :, :shared], value[:1, :, :shared], scale=scale)
    )
    merged = own.float().lerp_(prefix.float(), (prefix_logsumexp - own_logsumexp).sigmoid_().unsqueeze(-1))
    return merged.to(value.dtype).reshape(rows, 1, heads, size), None
