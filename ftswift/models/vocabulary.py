"""Adds special tokens to a tokenizer and to its model's embeddings."""

from collections.abc import Sequence
from typing import Any

import torch

from ftswift.utils.errors import InputError


def add_tokens(tokenizer: Any, tokens: Sequence[str]) -> None:
    """Adds special tokens, and raises for one that the tokenizer cannot keep as a single new token."""
    if ordinary := set(tokens) & (tokenizer.get_vocab().keys() - tokenizer.get_added_vocab().keys()):
        raise InputError(f"--new_special_tokens: {min(ordinary)!r} is ordinary text to this tokenizer. Choose another.")
    tokenizer.add_tokens(list(tokens), special_tokens=True)
    for token in tokens:
        if len(tokenizer.encode(token, add_special_tokens=False)) != 1:
            raise InputError(f"--new_special_tokens: this tokenizer cannot keep {token!r} whole. Choose another.")


@torch.no_grad()
def init_new_token_embeddings(model: Any, known: int, needed: int) -> None:
    """Grows the embeddings to `needed` rows, and sets the rows from `known` on to the mean of the others.

    A new token then starts no likelier than any other.
    """
    if needed <= known:
        return
    grow_embeddings(model, needed)
    head = model.get_output_embeddings()
    for weight in (model.get_input_embeddings().weight, *(getattr(head, name, None) for name in ("weight", "bias"))):
        if weight is not None:
            weight[known:needed] = weight[:known].mean(0, dtype=torch.float32)


@torch.no_grad()
def grow_embeddings(model: Any, rows: int) -> None:
    """Grows the embedding and the LM head to at least `rows`. Many models have spare rows already."""
    before = len(model.get_input_embeddings().weight)
    if rows <= before:
        return
    with torch.random.fork_rng(devices=[]):
        model.resize_token_embeddings(rows, mean_resizing=False)
    if (bias := getattr(model.get_output_embeddings(), "bias", None)) is not None:
        bias[before:] = bias[:before].mean(dtype=torch.float32)
