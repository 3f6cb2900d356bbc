"""Making an error name each flag as the user typed it. The code itself only ever writes a flag's main name."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ftswift.utils.errors import FtswiftError, TrainingInterrupted

QUOTED = r"""(?<!\w)'[^']*'(?!\w)|"[^"]*\""""
# A word of its own, and so no part of a path. "A run's --output_dir" is the flag of an earlier command.
FLAG = r"(?<![^\s(])(?<!run's )--(?P<name>\w+)(?=[.,;:?)]*(\s|$))"


@contextmanager
def respelled_errors(spellings: Mapping[str, str], values: Iterable[Any] = ()) -> Iterator[None]:
    """Rewrites the flags in an error from the block, by `spellings`: from a flag's main name to what was typed.

    Quoted text stays as it is, and so do `values`, the user's own paths and text, wherever the message repeats them.
    """
    try:
        yield
    except FtswiftError as error:
        if not isinstance(error, TrainingInterrupted):  # which holds a whole command line
            error.args = (_respell(str(error), spellings, values),)
        raise


def _respell(message: str, spellings: Mapping[str, str], values: Iterable[Any]) -> str:
    items = (item for value in values for item in (value if isinstance(value, list | tuple) else [value]))
    texts = [item for item in items if isinstance(item, str) and "--" in item and not re.fullmatch(r"--\w*", item)]
    pattern = "|".join([*map(re.escape, sorted(texts, key=len, reverse=True)), QUOTED, FLAG])
    return re.sub(pattern, lambda m: f"--{spellings[m['name']]}" if m["name"] in spellings else m[0], message)
