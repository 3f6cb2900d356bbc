"""Reading coordinates out of an answer."""

import math
import re

NUMBER = re.compile(r"(?<![\w.])[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?")
# What may stand between two numbers of one vector: commas, brackets, quotes, and names as in "x=1, y=2".
BETWEEN = re.compile(r"""(?:[\s,;()\[\]{}"']|\b[xy]\d?["']?\s*[=:])*""")


def last_vector(text: str) -> list[float]:
    """The last unbroken run of numbers, so that "Step 3: [0.1, 0.2]" gives two. Empty if one is not finite."""
    vector: list[float] = []
    end = 0
    for number in NUMBER.finditer(text):
        if not BETWEEN.fullmatch(text, end, number.start()):
            vector = []
        vector.append(float(number[0]))
        end = number.end()
    return vector if all(map(math.isfinite, vector)) else []
