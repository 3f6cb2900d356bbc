"""The interface that every hub implements, and its errors."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from typing import Protocol

TITLES = {"hf": "Hugging Face", "ms": "ModelScope"}

ProgressLogger = Callable[[str, str, float], None]
"""Called with the stage (`checked`, `hashed`, `worked` or `sent`), a file's name, and how many bytes it has come.

The stage `storing` says that so many bytes have all been sent, and that the hub's answer is awaited.
"""


class HubError(Exception):
    """A hub call failed; the message is written for the user, and holds no token."""


class HubUnreachableError(HubError):
    """The hub gave no usable answer, so nothing is known about the repo. Worth trying again."""

    def __init__(self, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class RepoUnavailableError(HubError):
    """The hub answered: no such repo or revision, or no access to it."""


class HubRefusedError(HubError):
    """The hub said no, or what was asked cannot be done. Trying again would change nothing."""


@dataclass(frozen=True)
class Repo:
    """A model or data set repo on one hub, at an optional revision."""

    hub: str
    repo_id: str
    revision: str | None = None
    kind: str = "model"

    def __str__(self) -> str:
        return f"{self.hub}:{self.repo_id}" + (f"@{self.revision}" if self.revision else "")


@dataclass(frozen=True)
class RemoteFile:
    """A file's size and hash, as a hub lists them."""

    size: int
    sha256: str | None = None
    git_id: str | None = None
    """All that Hugging Face tells of a small file."""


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
    """The operations that ftswift needs from a hub. Each raises only `HubError` for a failure of the hub."""

    name: str
    title: str
    token_variable: str
    min_storing_seconds: float
    """How long an upload waits for the answer to a large file, however small it is and whatever the timeout."""
    can_move_tags: bool

    @property
    def token(self) -> str | None:
        """Returns the token that was given, or else the client's own."""

    def resolve(self, repo_id: str, revision: str | None) -> Snapshot:
        """Asks the hub what a model's repo holds. Fails within seconds when the hub is down."""

    def cached(self, repo_id: str, revision: str | None) -> Snapshot | None:
        """Returns what the client's cache holds of a model's repo, which may be only part of it."""

    def cached_folder(self, repo: Repo) -> Path | None:
        """Returns the cache's folder for a repo of any kind, if it has one."""

    def download(self, snapshot: Snapshot, files: Sequence[str]) -> Path:
        """Downloads `files` into the client's cache, and returns their folder."""

    def is_immutable(self, revision: str | None) -> bool:
        """Says whether a cached copy of `revision` can never be out of date."""

    def url(self, repo: Repo) -> str:
        """Returns the repo's web address."""

    def username(self) -> str:
        """Returns the name of the token's user. Refuses a token that is known to be read-only."""

    def is_private(self, repo: Repo) -> bool | None:
        """Says whether the repo is private, or returns None if it does not exist."""

    def create(self, repo: Repo, *, private: bool) -> str | None:
        """Creates the repo, and returns the licence that the hub made us choose, if any."""

    def require_branch(self, repo: Repo) -> None:
        """Creates the branch `repo.revision` where the hub can, and else refuses one that is missing, or a tag."""

    def list_refs(self, repo: Repo) -> tuple[list[str], list[str]]:
        """Returns the names of the repo's branches, and of its tags."""

    def head(self, repo: Repo) -> str | None:
        """Returns the commit that `repo.revision` is at, if the hub's client tells."""

    def set_tag(self, repo: Repo, tag: str, *, exists: bool) -> None:
        """Tags `repo.revision`. Only a hub that `can_move_tags` is asked for a tag that `exists`."""

    def list_files(self, repo: Repo) -> dict[str, RemoteFile]:
        """Returns the repo's files by path."""

    def fetch(self, repo: Repo, names: Collection[str], folder: Path | None) -> Path:
        """Downloads one or more files into `folder`, or else the client's cache, and returns where."""

    def commit(
        self, repo: Repo, adds: Mapping[str, Path], deletes: Collection[str], message: str, progress: ProgressLogger
    ) -> str | None:
        """Uploads and deletes files in one atomic commit, unless the hub limits the files in one.

        Returns the commit's id, if the hub's client tells.
        """

    def configure_upload_process(self) -> None:
        """Changes the client's process-wide settings, for a process that does its own waiting and retrying."""


def tag_is_no_branch(repo: Repo) -> HubRefusedError:
    """Returns the error for a push to a revision that is a tag."""
    return HubRefusedError(
        f"{repo} is a tag, and a push goes to a branch. Name the repo without it; --hub_tag tags the new commit"
    )


def report_upload(progress: ProgressLogger, name: str, size: int, position: int) -> None:
    """Reports how far a client has read a file that it is uploading."""
    progress("sent", name, position)
    if position == size:
        progress("storing", name, size)


def list_relative_files(folder: Path) -> tuple[str, ...]:
    """Returns the sorted relative paths of all files under a folder."""
    return tuple(sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()))


def first_line(error: BaseException | str, token: str | None = None) -> str:
    """Returns an error's first line without the token or a signed URL's query, which clients and servers may quote."""
    text = str(error).replace(token, "***") if token else str(error)
    text = re.sub(r"\[Errno -?\d+\] ", "", text)
    lines = re.sub(r"(https?://[^\s?'\"]+)\?[^\s'\"]+", r"\1", text).strip().splitlines()
    return "".join(filter(str.isprintable, lines[0]))[:300].rstrip(".") if lines else type(error).__name__


def describe_network_error(error: BaseException, token: str | None = None) -> str:
    """Returns why a request failed. Clients wrap the socket's error in layers of reprs, so this looks beneath them."""
    for cause in _causes(error):
        if isinstance(cause, OSError) and isinstance(cause.errno, int) and cause.strerror:
            return first_line(cause.strerror, token)
        if isinstance(cause, TimeoutError):
            return "no answer in time"
        if isinstance(cause, ConnectionError | HTTPException):
            return "the connection was lost"
    return first_line(getattr(error, "message", None) or error, token)


def _causes(error: BaseException | None) -> list[BaseException]:
    chain: list[BaseException] = []
    while error is not None and error not in chain:
        chain.append(error)
        error = error.__cause__ or error.__context__
    return chain
