"""Adding special tokens to a tokenizer and to its model."""

from collections.abc import Sequence
from typing import Any

import torch

from ftswift.utils.errors import InputError


def add_tokens(tokenizer: Any, tokens: Sequence[str]) -> None:
    if ordinary := set(tokens) & (tokenizer.get_vocab().keys() - tokenizer.get_added_vocab().keys()):
        raise InputError(f"--new_special_tokens: {min(ordinary)!r} is ordinary text to this tokenizer. Choose another.")
    tokenizer.add_tokens(list(tokens), special_tokens=True)
    for token in tokens:
        if len(tokenizer.encode(token, add_special_tokens=False)) != 1:
            raise InputError(f"--new_special_tokens: this tokenizer cannot keep {token!r} whole. Choose another.")


@torch.no_grad()
def init_new_token_embeddings(model: Any, known: int, needed: int) -> None:
    """Rows from `known` on start at the mean of the others, so that a new token is no likelier than any."""
    if needed <= known:
        return
    grow_embeddings(model, needed)
    head = model.get_output_embeddings()
    for table in (model.get_input_embeddings().weight, head.weight, getattr(head, "bias", None)):
        if table is not None:
            table[known:needed] = table[:known].mean(0, dtype=torch.float32)


@torch.no_grad()
def grow_embeddings(model: Any, rows: int) -> None:
    """Many models have spare rows already."""
    before = len(model.get_input_embeddings().weight)
    if rows <= before:
        return
    with torch.random.fork_rng(devices=[]):
        model.resize_token_embeddings(rows, mean_resizing=False)
    if (bias := getattr(model.get_output_embeddings(), "bias", None)) is not None:
        bias[before:] = bias[:before].mean(dtype=torch.float32)
