"""Making sure that a trained model's answers end."""

from typing import Any

import torch
from torch import Tensor

from ftswift.data.templates.encoder import ChatEncoder

SAMPLING_SETTINGS = ("temperature", "top_k", "top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff")


def end_of_turn_ids(encoder: ChatEncoder) -> list[int]:
    if encoder.is_encoder_decoder:
        return []
    return encoder.template.tokenizer.encode(encoder.answers.end_of_turn, add_special_tokens=False)


def stop_at_end_of_turn(model: Any, encoder: ChatEncoder) -> str | None:
    """Add the template's end-of-turn token to those that end generation. A mark of several tokens
    cannot be added; it is returned, for use as a stop string."""
    mark = end_of_turn_ids(encoder)
    if len(mark) != 1:
        return encoder.answers.end_of_turn if mark else None
    if mark[0] not in (stops := stop_ids(model)):
        model.generation_config.eos_token_id = [*stops, *mark]
    return None


def stop_ids(model: Any) -> list[int]:
    stops = model.generation_config.eos_token_id
    return [stops] if isinstance(stops, int) else list(stops or [])


def drop_unused_sampling_settings(generation_config: Any) -> None:
    """A temperature without sampling loads, but is rejected when it is saved, hours later."""
    if not generation_config.do_sample:
        for name in SAMPLING_SETTINGS:
            setattr(generation_config, name, None)


@torch.no_grad()
def find_untrained_end_of_turn(head: Tensor, encoder: ChatEncoder) -> int | None:
    """A base model often has chat markers that it never saw. Their rows in the LM head are near zero or
    copies of one another, so with the head frozen no hidden state can pick one out."""
    mark = end_of_turn_ids(encoder)
    if len(mark) != 1 or head.is_meta or mark[0] >= len(head):
        return None
    norms = head.norm(dim=1).float()
    likeness = (head @ head[mark[0]]).float() / (norms * norms[mark[0]])
    likeness[mark[0]] = 0
    is_untrained = norms[mark[0]] < 0.05 * norms.median() or likeness.nan_to_num().max() > 0.995
    return mark[0] if is_untrained else None
