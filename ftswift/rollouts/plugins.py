"""Imports reward plugins that were written for ms-swift, which need not be installed."""

import importlib.util
import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from typing_extensions import override

from ftswift.utils.errors import InputError, one_line

OTHER_REGISTRIES = ("rm_plugins", "multi_turns", "envs", "context_managers")
"""A plugin may fill these. The flags that would choose from them are refused."""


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
            raise InputError(
                f"--external_plugins {file} cannot be imported: {type(error).__name__}: {one_line(error)}."
            ) from error
    return orms


class _Missing:
    """Any other class or function of ms-swift's. A plugin may import and subclass it, but not call it."""

    def __init__(self, *_: Any, **__: Any) -> None:
        raise NotImplementedError(
            f"of ms-swift, a plugin gets only ORM, AsyncORM, orms and get_logger, and not {type(self).__name__}"
        )


class _StandInImporter(MetaPathFinder, Loader):
    """Makes any `swift` module. ms-swift's own example plugin imports from many, for parts that no reward uses."""

    def __init__(self, orms: dict[str, Any]) -> None:
        self._names: dict[str, Any] = {"ORM": ORM, "AsyncORM": type("AsyncORM", (ORM,), {}), "orms": orms}
        self._names |= {"get_logger": lambda *_, **__: logging.getLogger("ftswift.plugin")}
        self._names |= {name: {} for name in OTHER_REGISTRIES}

    @override
    def find_spec(self, fullname: str, path: Any, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(fullname, self, is_package=True) if _is_swift(fullname) else None

    @override
    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(self._names, __getattr__=_missing)


def _missing(name: str) -> type:
    if name.startswith("__"):
        raise AttributeError(name)
    return type(name, (_Missing,), {})


def _is_swift(module: str) -> bool:
    return module.partition(".")[0] == "swift"


@contextmanager
def _standing_in_for_swift(orms: dict[str, Any], folder: Path) -> Iterator[None]:
    """Also lets the plugin import the modules beside it."""
    installed = {name: sys.modules.pop(name) for name in list(filter(_is_swift, sys.modules))}
    sys.meta_path.insert(0, importer := _StandInImporter(orms))
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))
        sys.meta_path.remove(importer)
        for name in list(filter(_is_swift, sys.modules)):
            del sys.modules[name]
        sys.modules.update(installed)
