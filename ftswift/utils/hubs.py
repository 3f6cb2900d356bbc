"""Using `ftswift_hub` from the library: its errors as ours, its token, and a repo's files."""

import logging
import re
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import ftswift_hub
from ftswift.utils.errors import FtswiftError, InputError
from ftswift_hub import Repo
from ftswift_hub.base import RemoteFile, list_relative_files
from ftswift_hub.mirror import list_repo_files_safely

logger = logging.getLogger(__name__)

HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def is_repo_reference(text: str) -> bool:
    """Says whether the text names a repo by its prefix, `hf:` or `ms:`."""
    return ftswift_hub.split_hub_prefix(text)[0] is not None


@contextmanager
def translate_hub_errors() -> Iterator[None]:
    """Turns a hub's outage into `FtswiftError`, and its other errors into `InputError`."""
    try:
        yield
    except ftswift_hub.HubUnreachableError as error:
        raise FtswiftError(f"{error}. Check the network, and try again.") from None
    except ftswift_hub.HubError as error:
        raise InputError(f"{error}.") from None


@contextmanager
def use_hub_token(token: str | None, hubs: Collection[str]) -> Iterator[None]:
    """Uses `token` for the one hub in `hubs` during the block.

    It also removes it from `sys.argv`, which trackers upload.
    """
    if token and token.strip():
        sys.argv[:] = [word.replace(token.strip(), "***") for word in sys.argv]
    with translate_hub_errors(), ftswift_hub.using_token(token, hubs):
        yield


class RepoFiles:
    """The files of a repo, or during an outage those of its cached copy."""

    def __init__(self, repo: Repo) -> None:
        self.repo, self._cached = repo, None
        self.listing: dict[str, RemoteFile] = {}
        with translate_hub_errors():
            self._hub = ftswift_hub.open_hub(repo.hub)
            try:
                self.listing = list_repo_files_safely(self._hub, repo)
                self.names = tuple(self.listing)
            except ftswift_hub.HubUnreachableError as outage:
                if (cached := self._hub.cached_folder(repo)) is None:
                    raise
                logger.warning("%s; using the cached copy of %s.", outage, repo)
                self._cached, self.names = cached, list_relative_files(cached)

    def fetch(self, wanted: Callable[[str], bool], folder: Path | None = None) -> Path:
        """Downloads the `wanted` files into `folder`, or else the client's cache, and returns the folder of the repo's
        root.
        """
        with translate_hub_errors():
            return self._cached or self._hub.fetch(self.repo, list(filter(wanted, self.names)), folder)
