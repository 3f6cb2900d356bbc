"""Declaring one option, and converting what a user typed into its value.

An option group is a frozen dataclass of such options. The first line of its docstring is its heading in `--help`.
"""

import dataclasses
import json
import math
import os
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from ftswift.utils.errors import InputError

TRUE_WORDS = ("true", "1", "yes", "on")
FALSE_WORDS = ("false", "0", "no", "off")
INTERVALS = ("no", "steps", "epoch")
KIND_NAMES = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    tuple: "one or more names",
    dict: "a JSON object",
}


class Resume(Enum):
    """Whether a resumed run may change a flag. A warm start is `--resume_only_model`."""

    FIXED = auto()
    """A resume must repeat it, since the saved optimizer state, best score or position in the data depends on it.
    A warm start may change it."""
    FIXED_BY_WEIGHTS = auto()
    """It decides which weights exist or train, so a warm start must repeat it too."""
    SHAPES_DATA = auto()
    """It turns files into examples. A resume may change it only if the examples come out the same."""
    FREE = auto()
    """A resume may change it. The model, the data and the rows in a step are compared by value, not by their flags."""
    PER_COMMAND = auto()
    """It belongs to one command line, so a resume never takes it from the run's record."""


def option(
    default: Any,
    help: str,
    *,
    aliases: Sequence[str] = (),
    choices: Sequence[str] = (),
    synonyms: Mapping[str, str] | None = None,
    minimum: float | None = None,
    below: float | None = None,
    upstream: bool = False,
    secret: bool = False,
    resume: Resume = Resume.FIXED,
    reader: Callable[[Any], Any] | None = None,
) -> Any:
    """Declares one field of an option group, which becomes a flag and a config key.

    `aliases` are other names for the flag, and `synonyms` other spellings of its values. An `upstream` option is passed
    to `TrainingArguments` under its own name. A `secret` one is never shown or stored. `resume` says whether a resumed
    run may change it; by default it may not. A `reader` replaces the usual conversion from text.
    """
    details = {
        "help": help,
        "aliases": tuple(aliases),
        "choices": tuple(choices),
        "synonyms": synonyms or {},
        "minimum": minimum,
        "below": below,
        "upstream": upstream,
        "secret": secret,
        "resume": resume,
        "reader": reader,
    }
    return dataclasses.field(default=default, repr=not secret, metadata=details)


@dataclass(frozen=True, kw_only=True)
class Option:
    """One flag: its name, type and default, and all that `option` declared of it."""

    name: str
    kind: type
    default: Any
    help: str
    aliases: tuple[str, ...]
    choices: tuple[str, ...]
    synonyms: Mapping[str, str]
    minimum: float | None
    below: float | None
    upstream: bool
    secret: bool
    resume: Resume
    reader: Callable[[Any], Any] | None

    def read(self, given: Any) -> Any:
        """Converts and checks a value from the command line, a config file or Python."""
        try:
            value = self.reader(given) if self.reader else _convert(given, self.kind)
        except InputError:
            raise
        except (TypeError, ValueError) as error:
            if self.secret:
                raise InputError(f"--{self.name} must be {KIND_NAMES[self.kind]}.") from None
            raise InputError(f"--{self.name} is {given!r}; it must be {KIND_NAMES[self.kind]}.") from error
        if self.choices:
            value = self.synonyms.get(value.lower(), value.lower())
            if value not in self.choices:
                raise InputError(f"--{self.name} is {given!r}; choose from {', '.join(self.choices)}.")
        if self.minimum is not None and value < self.minimum:
            raise InputError(f"--{self.name} is {given}; it must be at least {self.minimum}.")
        if self.below is not None and value >= self.below:
            raise InputError(f"--{self.name} is {given}; it must be below {self.below}.")
        return value


def list_options(group: type) -> list[Option]:
    """Returns a group's options, in the order of its fields."""
    return [
        Option(name=field.name, kind=_kind(field.type), default=field.default, **field.metadata)
        for field in dataclasses.fields(group)
        if field.metadata
    ]


def option_names(*groups: type) -> list[str]:
    """Returns the names of these groups' options, in order."""
    return [each.name for group in groups for each in list_options(group)]


def check_values(group: Any) -> None:
    """Converts and checks the fields of a group that a user built in Python, as the command line would."""
    for declared in list_options(type(group)):
        if (value := getattr(group, declared.name)) is not None:
            object.__setattr__(group, declared.name, declared.read(value))


def _kind(annotation: Any) -> type:
    if isinstance(annotation, types.UnionType):
        annotation = typing.get_args(annotation)[0]
    return typing.get_origin(annotation) or annotation


def _convert(value: Any, kind: type) -> Any:
    if kind is tuple:
        items = value if isinstance(value, list | tuple) else [value]
        return tuple(_convert(item, str) for item in items)
    if kind is dict:
        return dict(json.loads(value) if isinstance(value, str) else value)
    if kind is str and isinstance(value, int | float):  # as YAML reads `true` or `0.5`
        return json.dumps(value)
    if kind is str:
        return os.fsdecode(value)
    if kind is bool:
        return (TRUE_WORDS + FALSE_WORDS).index(str(value).strip().lower()) < len(TRUE_WORDS)
    number = float(value)
    if isinstance(value, bool) or not math.isfinite(number) or (kind is int and not number.is_integer()):
        raise ValueError(value)
    return kind(number)
