"""Copying between repos and folders, sending only what differs."""

import tempfile
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath, PureWindowsPath

from ftswift_hub.base import Hub, HubRefusedError, HubUnreachableError, RemoteFile, Repo
from ftswift_hub.file_hashes import LocalFile


@dataclass(frozen=True)
class Changes:
    """The files that a copy adds and updates, and those that only the destination has."""

    added: list[str]
    updated: list[str]
    extra: list[str]
    """What only the destination has."""
    commit: str | None = None
    """The commit that a copy to a repo made, if the hub's client tells."""

    @classmethod
    def between(cls, source: Collection[str], destination: Collection[str], same: Collection[str]) -> "Changes":
        """Compares two lists of names, given those whose contents are the `same`."""
        return cls(
            added=sorted(name for name in source if name not in destination),
            updated=sorted(name for name in source if name in destination and name not in same),
            extra=sorted(name for name in destination if name not in source),
        )

    @property
    def copied(self) -> list[str]:
        """Returns the files that must be transferred."""
        return self.added + self.updated


def list_repo_files_safely(hub: Hub, repo: Repo) -> dict[str, RemoteFile]:
    """Lists a repo's files, and refuses a name that would lead outside the folder that it is downloaded to."""
    files = hub.list_files(repo)
    for name in files:
        if PurePosixPath(name).is_absolute() or PureWindowsPath(name).anchor or ".." in PureWindowsPath(name).parts:
            raise HubRefusedError(f"{repo} lists a file outside itself, {name!r}")
    return files


def fetch_verified(hub: Hub, repo: Repo, files: Mapping[str, RemoteFile], folder: Path | None) -> Path:
    """Downloads files and checks their hashes, since in an outage a client may return an older copy as a success."""
    place = hub.fetch(repo, list(files), folder)
    for name, remote in files.items():
        if not (place / name).is_file() or not LocalFile(place / name).matches(remote):
            raise HubUnreachableError(f"{name} of {repo} did not arrive as {hub.title} lists it")
    return place


def find_equal_files(
    hub: Hub, repo: Repo, source: Mapping[str, RemoteFile], destination: Mapping[str, RemoteFile]
) -> set[str]:
    """Returns the files that are equal in two repos.

    The hubs hash small files differently, so those are downloaded to be compared.
    """
    pairs = {name: (file, destination[name]) for name, file in source.items() if name in destination}
    pairs = {name: (one, other) for name, (one, other) in pairs.items() if one.size == other.size}
    comparable = {name for name, (one, other) in pairs.items() if bool(one.sha256) == bool(other.sha256)}
    same = {name for name in comparable if pairs[name][0] == pairs[name][1]}
    if unknown := {name: source[name] for name in pairs.keys() - comparable}:
        with tempfile.TemporaryDirectory() as scratch:
            folder = fetch_verified(hub, repo, unknown, Path(scratch))
            same |= {name for name in unknown if LocalFile(folder / name).matches(destination[name])}
    return same


def download_into(
    hub: Hub, repo: Repo, files: Mapping[str, RemoteFile], folder: Path, subfolder: str, check: Callable[[], None]
) -> None:
    """Downloads files into `folder`, with `subfolder` taken off the front of each name.

    Nothing there changes until every file has arrived and `check` has passed.
    """
    if not files:
        return
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="_ftswift_pull.", dir=folder) as scratch:
        fetched = fetch_verified(hub, repo, files, Path(scratch))
        check()
        for name in files:
            target = folder / PurePosixPath(name).relative_to(subfolder)
            target.parent.mkdir(parents=True, exist_ok=True)
            (fetched / name).replace(target)
