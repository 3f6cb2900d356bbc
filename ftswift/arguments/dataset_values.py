"""Reading the values of `--dataset` and `--columns`: paths, or rows that a Python caller holds."""

import json
import logging
import math
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

from ftswift.utils.errors import InputError
from ftswift.utils.hubs import translate_hub_errors
from ftswift_hub import choose_hub

logger = logging.getLogger(__name__)

BARE_REPO = re.compile(r"(?P<owner>[A-Za-z0-9][\w.-]*)/(?P<name>[\w.-]+)(:[\w.-]*){0,2}(#\d+)?", re.ASCII)
FILE_SUFFIX = re.compile(r"\.[a-z]{2,7}$", re.IGNORECASE)


class InMemoryRows(str):
    """Rows passed from Python. As a string it is a placeholder, which is all that a run stores and shows of them."""

    rows: Iterable[Any]

    def __new__(cls, rows: Iterable[Any]) -> Self:
        """Wraps the rows without reading them."""
        given = super().__new__(cls, "rows from Python")
        given.rows = rows
        return given

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @property
    def name(self) -> str:
        """Returns the placeholder, as a file's path would return its name."""
        return str(self)


def read_dataset_names(given: Any) -> tuple[str, ...]:
    """Converts one data set, or a list of them, to a tuple of names. A list of rows is one data set."""
    is_list = isinstance(given, list | tuple) and not (given and isinstance(given[0], Mapping) and _is_row(given[0]))
    return tuple(map(_dataset_name, given if is_list else [given]))


def with_hub_prefix(spec: str, use_hf: bool | None) -> str:
    """Returns a bare `owner/name` as a reference to the chosen hub, unless it looks like a path or a mistyped one."""
    repo = BARE_REPO.fullmatch(spec)
    if repo is None or FILE_SUFFIX.search(repo["name"]) or Path(repo["owner"]).exists():
        return spec
    with translate_hub_errors():
        reference = f"{choose_hub(use_hf) or 'ms'}:{spec}"
    logger.info("No folder here is named %s, so the data set is %s.", repo["owner"], reference)
    return reference


def read_column_pairs(given: Any) -> tuple[str, ...]:
    """Converts `OLD=NEW` words, or a mapping, to a tuple of `OLD=NEW` words."""
    pairs: list[str] = []
    for item in given if isinstance(given, list | tuple) else [given]:
        if isinstance(item, str) and item.lstrip().startswith("{"):
            item = json.loads(item)
        pairs += [f"{old}={new}" for old, new in item.items()] if isinstance(item, Mapping) else [item]
    for pair in pairs:
        if not isinstance(pair, str) or "=" not in pair:
            raise InputError(
                f"--columns has {pair!r}; write YOURS=OURS, as in --columns Frage=question Antwort=answer."
            )
    return tuple(pairs)


def read_weights(given: Any) -> tuple[float, ...]:
    """Converts the numbers of `--interleave_prob`, which may also be joined by commas."""
    text = " ".join(map(str, given)) if isinstance(given, list | tuple) else str(given)
    problem = f"--interleave_prob is {text!r}; give a share of at least 0 for each data set, as in 0.8 0.2."
    try:
        weights = tuple(map(float, text.replace(",", " ").split()))
    except ValueError as error:
        raise InputError(problem) from error
    if weights and not (min(weights) >= 0 and 0 < sum(weights) < math.inf):
        raise InputError(problem)
    return weights


def _is_row(mapping: Mapping[Any, Any]) -> bool:
    return not type(mapping).__name__.endswith("DatasetDict")


def _dataset_name(given: Any) -> str:
    if isinstance(given, str | bytes | os.PathLike):
        return given if isinstance(given, InMemoryRows) else os.fsdecode(given)
    if isinstance(given, int | float):
        return str(given)
    if isinstance(given, Mapping):
        raise InputError('A data set cannot be a mapping. Give a file, a list of rows, or one split: data["train"].')
    if hasattr(given, "to_records"):  # a DataFrame iterates over its columns' names
        return InMemoryRows(given.to_dict("records"))
    if not (isinstance(given, Iterable) or hasattr(given, "__getitem__")):
        raise TypeError(given)
    return InMemoryRows(given)
