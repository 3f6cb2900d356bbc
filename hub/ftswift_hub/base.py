"""What every hub offers, and how it fails."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol


class HubError(Exception):
    """A hub call failed; the message is written for the user."""


class HubUnreachableError(HubError):
    """The hub gave no usable answer, so nothing is known about the repo."""


class RepoUnavailableError(HubError):
    """The hub answered: no such repo or revision, or no access to it."""


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    """A repo's files at one revision."""

    hub: str
    repo_id: str
    revision: str
    """As exact as the hub can say: a commit on Hugging Face, a branch or tag on ModelScope."""
    files: tuple[str, ...]
    requested_revision: str | None = None
    cached_at: Path | None = None
    """Set when the listing came from the local cache and not from the hub."""


class Hub(Protocol):
    name: str
    title: str

    def resolve(self, repo_id: str, revision: str | None) -> Snapshot:
        """Ask the hub what the repo holds. Fails within seconds when the hub is down."""

    def cached(self, repo_id: str, revision: str | None) -> Snapshot | None:
        """What the client's cache holds of the repo, which may be only part of it."""

    def download(self, snapshot: Snapshot, files: Sequence[str]) -> Path:
        """Bring `files` into the client's cache and return their folder."""

    def is_immutable(self, revision: str | None) -> bool:
        """Whether a cached copy of `revision` can never be out of date."""


def files_under(folder: Path) -> tuple[str, ...]:
    return tuple(sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()))


def first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__
