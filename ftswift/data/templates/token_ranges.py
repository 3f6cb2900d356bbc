"""Converts character ranges to token ranges."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

from ftswift.data.templates.chat_template import common_prefix_length

Range = tuple[int, int]


def by_offsets(spans: Sequence[Range], offsets: Sequence[Range]) -> list[Range]:
    """Converts character ranges with the offsets of a fast tokenizer."""

    def begins(token: int) -> int:
        # Some tokenizers trim a token's spaces from its offsets; it still begins where the last one ended.
        return min(offsets[token][0], offsets[token - 1][1] if token else 0)

    tokens = range(len(offsets))
    return [
        (bisect_right(offsets, start, key=itemgetter(1)), bisect_left(tokens, end, key=begins)) for start, end in spans
    ]


def by_counting(spans: Sequence[Range], text: str, ids: list[int], tokenizer: Any) -> list[Range]:
    """Converts character ranges for a tokenizer without offsets, by tokenizing the text before them.

    It continues from the previous range's end, where a special token forces a token boundary.
    """

    def tokens_before(position: int, anchor: Range) -> tuple[int, bool]:
        piece = tokenizer.encode(text[anchor[0] : position], add_special_tokens=False)
        shared = common_prefix_length(piece, ids[anchor[1] : anchor[1] + len(piece)])
        if anchor[0] and shared < max(len(piece) - 1, bool(piece)):  # more than the last token differs
            return tokens_before(position, (0, 0))
        return anchor[1] + shared, shared == len(piece)

    ranges, anchor = [], (0, 0)
    for start, end in spans:
        last, is_boundary = tokens_before(end, anchor)
        ranges.append((tokens_before(start, anchor)[0], last))
        if is_boundary and last:
            marker = tokenizer.convert_ids_to_tokens(ids[last - 1])  # it is read again, since it may swallow spaces
            anchor = (end - len(marker), last - 1) if text.endswith(marker, 0, end) else (end, last)
    return ranges
