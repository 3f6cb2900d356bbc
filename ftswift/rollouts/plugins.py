"""Imports reward plugins that were written for ms-swift, which need not be installed."""

import importlib.util
import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from ftswift.utils.errors import InputError, one_line


class ORM:
    """ms-swift's base class of a reward. `AsyncORM` is the same, with a `__call__` that is async."""

    def __init__(self, args: Any = None, **_: Any) -> None:
        self.args = args


def load_plugins(files: Sequence[str]) -> dict[str, Any]:
    """Runs the files, and returns what they put in `orms`, by name."""
    orms: dict[str, Any] = {}
    for file in files:
        path = Path(file).expanduser().absolute()
        spec = importlib.util.spec_from_file_location(f"ftswift_plugin_{path.stem}", path) if path.is_file() else None
        if spec is None or spec.loader is None:
            raise InputError(f"--external_plugins {file} is no Python file. Check the name.")
        sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)  # where its dataclasses look for it
        try:
            with _standing_in_for_swift(orms, path.parent):
                spec.loader.exec_module(module)
        except Exception as error:  # the user's code can fail in any way
            lacks_swift = isinstance(error, ImportError) and str(error.name).partition(".")[0] == "swift"
            advice = " Of ms-swift, a plugin gets only ORM, AsyncORM, orms and get_logger." * lacks_swift
            raise InputError(
                f"--external_plugins {file} cannot be imported: {type(error).__name__}: {one_line(error)}.{advice}"
            ) from error
    return orms


@contextmanager
def _standing_in_for_swift(orms: dict[str, Any], folder: Path) -> Iterator[None]:
    """Also lets the plugin import the modules beside it."""
    rewards = {"ORM": ORM, "AsyncORM": type("AsyncORM", (ORM,), {}), "orms": orms}
    logs = {"get_logger": lambda *_, **__: logging.getLogger("ftswift.plugin")}
    contents: dict[str, dict[str, Any]] = {
        "swift": logs,
        "swift.utils": logs,
        "swift.rewards": rewards,
        "swift.rewards.orm": rewards,
    }
    contents |= {"swift.plugin": rewards, "swift.plugin.orm": rewards}  # its names before 4.0
    installed = {name: sys.modules.pop(name) for name in contents if name in sys.modules}
    for name, attributes in contents.items():
        sys.modules[name] = module = ModuleType(name)
        vars(module).update({**attributes, "__path__": []})
        if parent := name.rpartition(".")[0]:
            setattr(sys.modules[parent], name.rpartition(".")[2], module)
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))
        for name in contents:
            del sys.modules[name]
        sys.modules.update(installed)
