"""Makes generation stop at the chat template's end-of-turn token."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

SAMPLING_SETTINGS = ("temperature", "top_k", "top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff")


def stop_at_end_of_turn(model: Any, end_of_turn_ids: Sequence[int]) -> None:
    """Adds the end-of-turn token to the model's EOS tokens. A marker of several tokens cannot be added."""
    if len(end_of_turn_ids) == 1 and end_of_turn_ids[0] not in (stops := stop_ids(model)):
        model.generation_config.eos_token_id = [*stops, *end_of_turn_ids]


def stop_ids(model: Any) -> list[int]:
    """Returns the token ids that end the model's generation."""
    stops = model.generation_config.eos_token_id
    return [stops] if isinstance(stops, int) else list(stops or [])


def drop_unused_sampling_settings(generation_config: Any) -> None:
    """Clears the sampling settings of a greedy config. transformers loads those, but rejects them when it saves."""
    if not generation_config.do_sample:
        for name in SAMPLING_SETTINGS:
            setattr(generation_config, name, None)


@torch.no_grad()
def find_untrained_end_of_turn(lm_head: Tensor, end_of_turn_ids: Sequence[int]) -> int | None:
    """Returns the end-of-turn token's id if the model never trained it, else None. `lm_head` is (vocab, hidden).

    A base model often has chat markers that it never saw. Their rows in the LM head are near zero or copies of one
    another, so with the head frozen no hidden state can select one.
    """
    if len(end_of_turn_ids) != 1 or lm_head.is_meta or (token := end_of_turn_ids[0]) >= len(lm_head):
        return None
    norms = lm_head.norm(dim=1).float()
    similarity = (lm_head @ lm_head[token]).float() / (norms * norms[token])
    similarity[token] = 0
    is_untrained = norms[token] < 0.05 * norms.median() or similarity.nan_to_num().max() > 0.995
    return token if is_untrained else None
