"""The library's side of `ftswift_hub`: its failures in our terms, and files from a repo that is not a base model."""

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
    return ftswift_hub.split_hub_prefix(text)[0] is not None


@contextmanager
def translate_hub_errors() -> Iterator[None]:
    try:
        yield
    except ftswift_hub.HubUnreachableError as error:
        raise FtswiftError(f"{error}. Check the network, and try again.") from None
    except ftswift_hub.HubError as error:
        raise InputError(f"{error}.") from None


@contextmanager
def use_hub_token(token: str | None, hubs: Collection[str]) -> Iterator[None]:
    """Also takes it off this process's command line, which trackers upload."""
    if token and token.strip():
        sys.argv[:] = [word.replace(token.strip(), "***") for word in sys.argv]
    with translate_hub_errors(), ftswift_hub.using_token(token, hubs):
        yield


class RepoFiles:
    """A repo's files, or during an outage those of its cached copy."""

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
        """Into `folder`, or else the client's cache. Returns the folder that stands for the repo's root."""
        with translate_hub_errors():
            return self._cached or self._hub.fetch(self.repo, list(filter(wanted, self.names)), folder)
