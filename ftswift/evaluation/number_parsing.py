"""Parses vectors and coordinates from a response."""

import math
import re
from collections.abc import Container

DIGITS = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
NUMBER = re.compile(rf"(?<![A-Za-z0-9_.]){DIGITS}")
NAMED = rf"""(?<![A-Za-z0-9_]){{}}["']?\s*[=:]\s*["']?({DIGITS})"""
# What may stand between two numbers of one vector: commas, brackets, quotes, and names as in "dx=1, dy=2".
BETWEEN = re.compile(r"""(?:[\s,;()\[\]{}"']|\b[A-Za-z]{1,8}\d?["']?\s*[=:])*""")
OPENING_BRACKET = re.compile(r"\s*[(\[]\s*")
# The minus sign, and Chinese commas, brackets and colon.
TO_ASCII_SIGNS = str.maketrans("\u2212\uff0c\u3001\uff08\uff09\uff1a", "-,,():")


def last_vector(text: str, lengths: Container[int]) -> list[float] | None:
    """Returns the last unbroken run of finite numbers whose length is in `lengths`, or None.

    "Step 3: [0.1, 0.2]" has runs of one and of two.
    """
    text, end = text.translate(TO_ASCII_SIGNS), 0
    runs: list[list[float]] = [[]]
    for number in NUMBER.finditer(text):
        gap = text[end : number.start()]
        if not BETWEEN.fullmatch(gap) or OPENING_BRACKET.fullmatch(gap):
            runs.append([])
        runs[-1].append(float(number[0]))
        end = number.end()
    return next((run for run in reversed(runs) if len(run) in lengths and all(map(math.isfinite, run))), None)


def named_point(text: str) -> list[float] | None:
    """Returns the point given by the last `x=` and `y=`, in either order, or None."""
    found = [re.findall(NAMED.replace("{}", name), text.translate(TO_ASCII_SIGNS), re.IGNORECASE) for name in "xy"]
    return [float(values[-1]) for values in found] if all(found) else None
