"""Computes what a batch's prompts have in common only once, and hands `generate` the resulting cache."""

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ftswift.data.collation import pad
from ftswift.data.templates.chat_template import common_prefix_length
from ftswift.generation.kv_cache import appending_cache
from ftswift.models import introspection
from ftswift.models.vision.parts import is_vision_language_model
from ftswift.utils import compat

MIN_SAVED_TOKENS = 64
"""Fewer would not repay the extra forward passes."""


def can_share_prefill(model: Any) -> bool:
    """Tells whether padding may lie between a row's tokens."""
    config = introspection.unwrap_peft(model).config.get_text_config()
    return has_plain_attention(model) and config._attn_implementation in ("sdpa", "eager")  # noqa: SLF001 - no public name


def has_plain_attention(model: Any) -> bool:
    """Tells whether it is a text model whose layers all have full attention and rotary positions."""
    base = introspection.unwrap_peft(model)
    config = base.config.get_text_config()
    layer_types = set(getattr(config, "layer_types", None) or ())
    return (
        not (introspection.why_not_a_language_model(model) or is_vision_language_model(base.config))
        and not (introspection.why_not_packable(model) or introspection.why_batch_dependent(model, 2**31))
        and (layer_types == {"full_attention"} or not (layer_types or getattr(config, "sliding_window", None)))
        and bool(getattr(config, "rope_parameters", None))
        and "logits_to_keep" in inspect.signature(type(base).forward).parameters
    )


class Prefill(NamedTuple):
    """`generate`'s inputs, and the number of tokens with which every row of their cache starts."""

    inputs: dict[str, Any]
    prefix_length: int = 0


@torch.no_grad()
def prefill_shared(model: Any, prompts: Sequence[Sequence[int]], pad_token_id: int) -> Prefill | None:
    """Puts all but each row's last token in the cache, or returns None if that saves too little.

    The prefix that all rows share is computed once, and the rest once for each distinct prompt. A row is then that
    prefix, its padding, and the rest of its prompt.
    """
    places = {prompt: place for place, prompt in enumerate(dict.fromkeys(map(tuple, prompts)))}
    shared = min(common_prefix_length(min(places), max(places)), min(map(len, places)) - 1)
    rests = [prompt[shared:] for prompt in places]
    if sum(map(len, prompts)) - shared - sum(map(len, rests)) < MIN_SAVED_TOKENS:
        return None
    device, prefix = model.device, torch.tensor([min(places)[:shared]], dtype=torch.long).expand(len(places), -1)
    ids = torch.cat([prefix, pad(rests, pad_token_id, "left")], 1).to(device)
    mask = torch.cat([torch.ones_like(prefix), pad([[1] * len(rest) for rest in rests], 0, "left")], 1).to(device)
    if ids.shape[1] == 1:
        return None
    base, positions = introspection.unwrap_peft(model), (mask.cumsum(1) - 1).clamp(min=0)
    cache = appending_cache(base.config)
    with_cache = {compat.cache_argument(base): cache}
    if shared:
        model(input_ids=ids[:1, :shared], **with_cache, use_cache=True, logits_to_keep=1)
        cache.batch_repeat_interleave(len(places))
    if shared < ids.shape[1] - 1:
        rest = {"input_ids": ids[:, shared:-1], "attention_mask": mask[:, :-1], "position_ids": positions[:, shared:-1]}
        model(**rest, **with_cache, use_cache=True, logits_to_keep=1)
    rows = torch.tensor([places[tuple(prompt)] for prompt in prompts], device=device)
    cache.batch_select_indices(rows)
    return Prefill({"input_ids": ids[rows], "attention_mask": mask[rows], **with_cache}, shared)
