"""Where a model came from: its data, its software and the runs before it. It is a part of `sft_args.json`."""

import platform
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from importlib import metadata
from typing import Any, Self

RECORDED_PACKAGES = ("ftswift", "torch", "transformers", "peft", "accelerate", "tokenizers")


@dataclass(frozen=True, kw_only=True)
class DataFile:
    """One data set as it was named, and a hash of its bytes. Rows that cannot be read twice have no hash."""

    dataset: str
    xxh3_128: str | None = None


@dataclass(frozen=True, kw_only=True)
class Ancestor:
    """A checkpoint that a later run started from."""

    parent: str
    """An absolute path, or a repo."""
    weights: str
    step: int | None = None
    run_id: str | None = None
    recipe: str | None = None
    train_data: Sequence[DataFile] = ()


@dataclass(frozen=True, kw_only=True)
class Lineage:
    """The field names are the stored keys; see docs/checkpoint-format.md."""

    step: int | None = None
    """That of the checkpoint that holds this record. A repo's root and a merged model have no other note of it."""
    train_data: Sequence[DataFile] = ()
    validation_data: Sequence[DataFile] = ()
    ancestors: Sequence[Ancestor] = ()
    """The parent first."""
    frozen_models: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """Hashes of the `reference`, the `teacher` or the `reward_models`."""
    versions: Mapping[str, str] = field(default_factory=dict)
    hardware: str | None = None

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Reads the stored form. Keys that a later release added are left out."""
        ancestors = [_build(Ancestor, each) for each in stored.get("ancestors", ())]
        return _build(cls, {**stored, "ancestors": ancestors, "versions": dict(stored.get("versions", {}))})


def installed_versions() -> dict[str, str]:
    """Returns the versions of Python and of the packages that decide a run's numbers."""
    versions = {"python": platform.python_version()}
    for package in RECORDED_PACKAGES:
        if found := next(iter(metadata.distributions(name=package)), None):  # a checkout need not be installed
            versions[package] = found.version
    return versions


def _build(kind: Any, stored: Mapping[str, Any]) -> Any:
    known = {each.name: stored[each.name] for each in fields(kind) if each.name in stored}
    for name in known.keys() & {"train_data", "validation_data"}:
        known[name] = [_build(DataFile, each) for each in known[name]]
    return kind(**known)
