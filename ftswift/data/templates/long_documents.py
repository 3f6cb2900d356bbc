"""Tokenizes a long document in overlapping windows. Given it whole, a fast tokenizer takes 200 bytes a character."""

from typing import Any, NamedTuple

from ftswift.data.bad_rows import BadRowError

WINDOW = 2**18
"""In characters, as is the overlap."""
OVERLAP = 2**12


class _Token(NamedTuple):
    id: int
    start: int
    end: int


def tokenize_in_windows(text: str, tokenizer: Any) -> list[int]:
    """Returns the text's token ids, without special tokens. The tokenizer must give offsets.

    A cut changes only the tokens near it, so two windows are joined at a token that both have, well inside each.
    """
    ids: list[int] = []
    start, tokens = 0, _tokenize_window(text, 0, tokenizer)
    while (end := start + WINDOW) < len(text):
        tail = [token for token in tokens if token.start >= end - OVERLAP]
        # From a token's own start, so that a run of digits or spaces is grouped as it was.
        start = tail[0].start if tail else end - OVERLAP
        following = _tokenize_window(text, start, tokenizer)
        middle = {token for token in tail if start + OVERLAP // 4 <= token.start and token.end <= end - OVERLAP // 4}
        if (shared := next((token for token in following if token in middle), None)) is None:
            raise BadRowError(
                f"the text is too long to tokenize whole, and has no break near character {end:,}; split it"
            )
        ids += [token.id for token in tokens[: tokens.index(shared)]]
        tokens = following[following.index(shared) :]
    return ids + [token.id for token in tokens]


def _tokenize_window(text: str, start: int, tokenizer: Any) -> list[_Token]:
    encoded = tokenizer(
        text[start : start + WINDOW], add_special_tokens=False, return_offsets_mapping=True, verbose=False
    )
    pairs = zip(encoded["input_ids"], encoded["offset_mapping"], strict=True)
    return [_Token(token, start + first, start + last) for token, (first, last) in pairs]
