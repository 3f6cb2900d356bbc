"""Formats examples and their statistics for the terminal."""

import json
import os
import re
from itertools import groupby
from statistics import median
from typing import Any, TextIO

from ftswift.data.constants import IGNORE_INDEX
from ftswift.data.templates.encoder import ChatEncoder, Example
from ftswift.data.templates.prompt_examples import ROW
from ftswift.utils.escaping import printable


def use_colour(stream: TextIO) -> bool:
    """Tells whether to colour output on this stream, following `NO_COLOR` and `FORCE_COLOR`."""
    return not os.environ.get("NO_COLOR") and (bool(os.environ.get("FORCE_COLOR")) or stream.isatty())


def legend(*, colour: bool) -> str:
    """Returns the phrase that explains how trained text is marked."""
    return "trained text is " + (_highlight("green", True) if colour else "in [[double brackets]]")


def format_item(encoder: ChatEncoder, example: Example, *, colour: bool, brief: bool = False) -> str:
    """Formats an example with its label, a pair's two sides, or a prompt."""
    if ROW in example.get("columns", {}):  # its one label only makes it count
        prompt = Example(input_ids=example["input_ids"], labels=[IGNORE_INDEX] * len(example["labels"]))
        return format_example(encoder, prompt, colour=colour, brief=brief) + _highlight("a sampled completion", colour)
    text = format_example(encoder, example, colour=colour, brief=brief)
    if "partner" in example:
        rejected = format_example(encoder, example["partner"], colour=colour, brief=brief)
        return f"chosen: {text}\n{'  ' * brief}rejected: {rejected}"
    label = example.get("columns", {}).get("label")
    return text if label is None else f"label {json.dumps(label)}: {text}"


def format_example(encoder: ChatEncoder, example: Example, *, colour: bool, brief: bool = False) -> str:
    """Decodes an example, with its labelled tokens highlighted. `brief` shortens it to a few lines."""
    ids, labels = example["input_ids"], example["labels"]
    if encoder.is_encoder_decoder:
        ids, labels = ids + labels, [IGNORE_INDEX] * len(ids) + labels
    segments = []
    for trained, pairs in groupby(zip(ids, labels, strict=True), key=lambda pair: pair[1] != IGNORE_INDEX):
        text = printable(encoder.template.tokenizer.decode([token for token, _ in pairs]))
        if brief and encoder.vision is not None:
            text = re.sub(f"({re.escape(encoder.vision.token)})\\1+", r"\1...", text)
        if brief:
            text = text.replace("\n", "\\n")
            text = text if len(text) <= 220 else f"{text[:100]} ... {text[-100:]}"
        segments.append(_highlight(text, colour) if trained else text)
    return "".join([*segments[:4], " ..."] if brief and len(segments) > 5 else segments)


def format_length_statistics(examples: Any) -> str:
    """Summarizes the examples' token counts and label counts in one line."""
    lengths, is_prompt = examples.lengths, ROW in examples[0].get("columns", {})
    return (
        f"{len(lengths):,} rows; tokens a row: min {lengths.min()}, median {median(lengths.tolist()):.0f}, "
        f"mean {lengths.mean():.0f}, max {lengths.max()}"
    ) + ("" if is_prompt else f"; labelled: mean {examples.label_counts.mean():.0f}")


def _highlight(text: str, colour: bool) -> str:
    return f"\x1b[1;32m{text}\x1b[0m" if colour else f"[[{text}]]"
