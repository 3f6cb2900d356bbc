"""Flags whose values are a user's own functions: `module:function` as text, or from Python the function itself."""

import pkgutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from ftswift.utils.errors import InputError, one_line


class NamedFunction(str):
    """A function that was passed from Python. As a string it is `module:name`, which is what a run stores of it."""

    function: Callable[..., Any]

    def __new__(cls, function: Callable[..., Any]) -> Self:
        """Wraps the function under its own name."""
        named = function if hasattr(function, "__name__") else getattr(function, "func", type(function))
        given = super().__new__(cls, f"{named.__module__}:{named.__name__}")
        given.function = function
        return given

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)  # a copy is for storing


def read_function_names(given: Any, flag: str) -> tuple[str, ...]:
    """Converts one item, or a list of them, to a tuple of names. Each is a name or a function."""
    items = given if isinstance(given, list | tuple) else [given]
    if not all(callable(item) or isinstance(item, str) for item in items):
        raise TypeError(given)
    names = tuple(NamedFunction(item) if callable(item) else item for item in items)
    if repeated := [name for name in names if isinstance(name, NamedFunction) and names.count(name) > 1]:
        raise InputError(f"--{flag} has two functions named {repeated[0]}; give each a name of its own.")
    return names


def resolve_function(name: str, flag: str) -> Callable[..., Any]:
    """Imports `module:function`. As under `python -m`, a module in the working folder is found."""
    if isinstance(name, NamedFunction):
        return name.function
    sys.path.append(working_folder := str(Path.cwd()))
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError, SyntaxError) as error:
        raise InputError(f"--{flag} {name} cannot be imported: {one_line(error)}. Check the name.") from error
    finally:
        sys.path.reverse()
        sys.path.remove(working_folder)
        sys.path.reverse()
