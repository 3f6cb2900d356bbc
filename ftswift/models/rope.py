"""Applying `--rope_scaling` and `--max_model_len` to a model's config."""

import math
from collections.abc import Mapping
from typing import Any

from ftswift.utils.errors import InputError

ORIGINAL = "original_max_position_embeddings"
# These describe the model's own rotary embedding, whatever scales it.
KEPT = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")
NEED_ORIGINAL = ("yarn", "llama3")
TYPE_DEFAULTS: Mapping[str, Mapping[str, float]] = {"llama3": {"low_freq_factor": 1.0, "high_freq_factor": 4.0}}


def extend_context(config: Any, rope_scaling: Mapping[str, Any] | None, max_model_len: int | None) -> Any:
    """Changes and returns a transformers config.

    A scaling without a factor gets the least whole one that reaches `max_model_len`, and is left out if that is 1.
    """
    if not (rope_scaling or max_model_len):
        return config
    text = config.get_text_config()
    own, context = getattr(text, "rope_parameters", None), getattr(text, "max_position_embeddings", None)
    if not (own and context):
        raise InputError("This model has no rotary positions to extend; leave out --rope_scaling and --max_model_len.")
    if not rope_scaling:
        text.max_position_embeddings = max_model_len
        return config
    if "rope_theta" not in own:
        raise InputError(
            "This model's kinds of layers have rotary positions of their own, which --rope_scaling cannot choose "
            "between. Edit rope_parameters in a copy of its config.json."
        )
    kind, factor = rope_scaling["rope_type"], rope_scaling.get("factor")
    original = rope_scaling.get(ORIGINAL) or own.get(ORIGINAL) or context
    if own.get("rope_type") == "linear" and ORIGINAL not in rope_scaling:
        original = int(context / own["factor"])
    if not (isinstance(original, int) and original > 0):
        raise InputError(f"{ORIGINAL} in --rope_scaling must be a whole number of tokens.")
    if factor is None:
        if max_model_len is None:
            raise InputError(f"--rope_scaling {kind} does not say how far; add --max_model_len, or a factor as JSON.")
        if (factor := math.ceil(max_model_len / original)) == 1:
            return config
    settings = {**TYPE_DEFAULTS.get(kind, {}), **{key: own[key] for key in KEPT if key in own}, **rope_scaling}
    settings.pop(ORIGINAL, None)
    text.rope_parameters = (
        settings | {"factor": float(factor)} | ({ORIGINAL: original} if kind in NEED_ORIGINAL else {})
    )
    # Dynamic scaling begins past this length, so with the new one it would never begin.
    text.max_position_embeddings = original if kind == "dynamic" else max_model_len or int(original * factor)
    return config


def context_length(config: Any) -> int | None:
    """Returns the number of tokens that the model is meant to hold, if its config says."""
    text = config.get_text_config()
    rope, context = getattr(text, "rope_parameters", None) or {}, getattr(text, "max_position_embeddings", None)
    return int(context * rope["factor"]) if context and rope.get("rope_type") == "dynamic" else context
