"""ModelScope, through `modelscope_hub`."""

import glob
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from modelscope_hub import HubApi, HubConfig, errors

from ftswift_hub.base import HubUnreachableError, RepoUnavailableError, Snapshot, files_under, first_line
from ftswift_hub.reachability import why_unreachable

DEFAULT_REVISION = "master"


class ModelScopeHub:
    name = "ms"
    title = "ModelScope"

    def __init__(self) -> None:
        # A new config reads the environment now; the client's shared one keeps its first reading.
        self._config = HubConfig()
        self._api = HubApi(self._config)

    def resolve(self, repo_id: str, revision: str | None) -> Snapshot:
        # The client alone retries a dead endpoint for over a minute.
        if reason := why_unreachable(str(self._config.endpoint)):
            raise HubUnreachableError(f"{self.title} cannot be reached ({reason})")
        if "/" not in repo_id:
            raise RepoUnavailableError(f"{repo_id} was not found on {self.title}, where ids are owner/name")
        revision = revision or DEFAULT_REVISION
        with self._translated_errors(repo_id, revision):
            listing = self._api.list_repo_files(repo_id, "model", revision=revision)
        files = tuple(file.path for file in listing if not file.is_dir)
        return Snapshot(hub=self.name, repo_id=repo_id, revision=revision, files=files)

    def cached(self, repo_id: str, revision: str | None) -> Snapshot | None:
        revision = revision or DEFAULT_REVISION
        try:
            folder = self._api.download_repo(repo_id, "model", revision=revision, local_files_only=True)
        except errors.CacheNotFound:
            return None
        return Snapshot(hub=self.name, repo_id=repo_id, revision=revision, files=files_under(folder), cached_at=folder)

    def download(self, snapshot: Snapshot, files: Sequence[str]) -> Path:
        with self._translated_errors(snapshot.repo_id, snapshot.revision):
            return self._api.download_repo(
                snapshot.repo_id,
                "model",
                revision=snapshot.revision,
                allow_patterns=[glob.escape(name) for name in files],
            )

    def is_immutable(self, revision: str | None) -> bool:
        return False

    @contextmanager
    def _translated_errors(self, repo_id: str, revision: str) -> Iterator[None]:
        try:
            yield
        except (errors.NotExistError, errors.InvalidParameter) as error:
            raise RepoUnavailableError(f"{repo_id} at {revision!r} was not found on {self.title}") from error
        except (errors.AuthenticationError, errors.PermissionDeniedError) as error:
            raise RepoUnavailableError(
                f"{self.title} refused access to {repo_id} (a private repo needs MODELSCOPE_API_TOKEN)"
            ) from error
        except errors.HubError as error:
            raise HubUnreachableError(f"{self.title} failed ({first_line(error)})") from error
