"""ModelScope, through `modelscope_hub`.

Commits go through its lower-level `legacy` client. `upload_folder` may split a push, creates a missing repo as
public, trusts a cache file over the hub, and hides whether a failure is worth trying again.
"""

import base64
import glob
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import requests
from modelscope_hub import HubApi, HubConfig, errors
from typing_extensions import override

from ftswift_hub.base import (
    TITLES,
    Hub,
    HubRefusedError,
    HubUnreachableError,
    ProgressLogger,
    RemoteFile,
    Repo,
    RepoUnavailableError,
    Snapshot,
    describe_network_error,
    first_line,
    list_relative_files,
    report_upload,
    tag_is_no_branch,
)
from ftswift_hub.file_hashes import LocalFile, WatchedFile
from ftswift_hub.reachability import PROBE_SECONDS, call_with_timeout
from ftswift_hub.tokens import clean_token

DEFAULT_REVISION = "master"
UNSTATED_LICENCE = "Other"
PUBLIC = 5
LARGE_FROM_BYTES = 2**16
LARGE_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth")
ALWAYS_SMALL = ("README.md", "config.json", "configuration.json", ".gitattributes")
MAX_ACTIONS_PER_COMMIT = 2000
# The hub reports a commit that lost a race as the caller's fault, or as a success with this code.
BUSY_CODE = "10030000001"
BUSY_WORDS = re.compile(
    "branch changed|could not update refs|please retry|try again|rejected by repository policy", re.I
)


class ModelScopeHub(Hub):
    """The `Hub` interface over `modelscope_hub`."""

    name = "ms"
    title = TITLES[name]
    token_variable = "MODELSCOPE_API_TOKEN"
    min_storing_seconds = 3600.0  # as its client does: a file is one request, which can only be sent again whole
    can_move_tags = False  # its client cannot delete one

    def __init__(self, token: str | None = None) -> None:
        # A new config reads the environment now; the client's shared one keeps its first reading.
        self._config = HubConfig(token=token)
        self._config.token = clean_token(self._config.token, self.token_variable)
        self._api = HubApi(self._config)

    @property
    @override
    def token(self) -> str | None:
        return self._config.token

    @override
    def resolve(self, repo_id: str, revision: str | None) -> Snapshot:
        revision = revision or DEFAULT_REVISION
        files = tuple(self.list_files(Repo(self.name, repo_id, revision)))
        return Snapshot(hub=self.name, repo_id=repo_id, revision=revision, files=files)

    @override
    def cached(self, repo_id: str, revision: str | None) -> Snapshot | None:
        revision = revision or DEFAULT_REVISION
        if (folder := self.cached_folder(Repo(self.name, repo_id, revision))) is None:
            return None
        return Snapshot(
            hub=self.name, repo_id=repo_id, revision=revision, files=list_relative_files(folder), cached_at=folder
        )

    @override
    def cached_folder(self, repo: Repo) -> Path | None:
        revision = repo.revision or DEFAULT_REVISION
        try:
            return self._api.download_repo(repo.repo_id, repo.kind, revision=revision, local_files_only=True)
        except errors.CacheNotFound:
            return None

    @override
    def download(self, snapshot: Snapshot, files: Sequence[str]) -> Path:
        repo = Repo(self.name, snapshot.repo_id, snapshot.revision)
        if (cache := self.cached_folder(repo)) is None:
            return self.fetch(repo, files, None)
        # The client would compare them too, but announces a download even when it needs none.
        listing, cached = self.list_files(repo), set(files) & set(list_relative_files(cache))
        if missing := set(files) - {name for name in cached if LocalFile(cache / name).matches(listing.get(name))}:
            return self.fetch(repo, missing, None)
        _drop_stale_model_files(cache, listing)
        return cache

    @override
    def is_immutable(self, revision: str | None) -> bool:
        return False

    @override
    def url(self, repo: Repo) -> str:
        return f"{self._config.endpoint}/{repo.kind}s/{repo.repo_id}"

    @override
    def username(self) -> str:
        self._require_reachable()
        with self._translated_errors(None):
            return str(self._api.whoami().username)

    @override
    def is_private(self, repo: Repo) -> bool | None:
        self._require_reachable()
        with self._translated_errors(repo):
            try:
                info = self._api.get_repo(repo.repo_id, repo.kind)
            except errors.NotExistError:
                return None
        return bool(info.private) or info.visibility not in (None, PUBLIC)

    @override
    def create(self, repo: Repo, *, private: bool) -> str | None:
        if repo.revision not in (None, DEFAULT_REVISION):
            raise HubRefusedError(f"{repo.repo_id} does not exist, so create it and {repo.revision!r} on {self.title}")
        with self._translated_errors(None), suppress(errors.AlreadyExistsError):
            visibility = "private" if private else "public"
            self._api.create_repo(repo.repo_id, repo.kind, visibility=visibility, license=UNSTATED_LICENCE)
            return UNSTATED_LICENCE
        return None

    @override
    def require_branch(self, repo: Repo) -> None:
        branches, tags = self.list_refs(repo)
        if repo.revision in tags and repo.revision not in branches:
            raise tag_is_no_branch(repo)
        if repo.revision not in branches:
            raise HubRefusedError(
                f"{repo.repo_id} has no branch {repo.revision!r}, and {self.title}'s client cannot make one. "
                "Create it on the repo's page"
            )

    @override
    def list_refs(self, repo: Repo) -> tuple[list[str], list[str]]:
        with self._translated_errors(repo):
            branches, tags = self._api.legacy.list_revisions_detail(repo.repo_id, repo.kind)
        return [branch["Revision"] for branch in branches], [tag["Revision"] for tag in tags]

    @override
    def head(self, repo: Repo) -> str | None:
        return None

    @override
    def set_tag(self, repo: Repo, tag: str, *, exists: bool) -> None:
        with self._translated_errors(None):
            self._api.create_repo_tag(repo.repo_id, repo.kind, tag, revision=repo.revision)

    @override
    def list_files(self, repo: Repo) -> dict[str, RemoteFile]:
        self._require_reachable()
        if "/" not in repo.repo_id:
            raise RepoUnavailableError(f"{repo.repo_id} was not found on {self.title}, where ids are owner/name")
        with self._translated_errors(repo):
            listing = self._api.list_repo_files(repo.repo_id, repo.kind, revision=repo.revision)
        return {file.path: RemoteFile(file.size, file.sha256) for file in listing if not file.is_dir}

    @override
    def fetch(self, repo: Repo, names: Collection[str], folder: Path | None) -> Path:
        with self._translated_errors(repo):
            place = self._api.download_repo(
                repo.repo_id,
                repo.kind,
                revision=repo.revision or DEFAULT_REVISION,
                allow_patterns=[glob.escape(name) for name in names],
                local_dir=folder,
            )
        if folder is None:
            _drop_stale_model_files(place, self.list_files(repo))
        return place

    @override
    def commit(
        self, repo: Repo, adds: Mapping[str, Path], deletes: Collection[str], message: str, progress: ProgressLogger
    ) -> None:
        blank = {"type": "normal", "size": 0, "sha256": "", "content": "", "encoding": ""}
        actions, revision = [], repo.revision or DEFAULT_REVISION
        with self._translated_errors(None):
            for name, path in adds.items():
                actions.append({**blank, "action": "create", "path": name, **self._content(repo, name, path, progress)})
            actions += [{**blank, "action": "delete", "path": name} for name in deletes]
            for start in range(0, len(actions), MAX_ACTIONS_PER_COMMIT):
                part = actions[start : start + MAX_ACTIONS_PER_COMMIT]
                self._api.legacy.create_commit(repo.repo_id, repo.kind, part, message, revision)

    @override
    def configure_upload_process(self) -> None:
        """Changes nothing: the calls of a push report a rate limit at once, and wait long enough."""

    def _content(self, repo: Repo, name: str, path: Path, progress: ProgressLogger) -> dict[str, Any]:
        file, base_name = LocalFile(path, partial(progress, "worked", name)), PurePosixPath(name).name
        is_large = file.size > LARGE_FROM_BYTES or (file.size > 0 and name.endswith(LARGE_SUFFIXES))
        if base_name in ALWAYS_SMALL or not is_large:
            return {"size": file.size, "content": base64.b64encode(path.read_bytes()).decode(), "encoding": "base64"}
        wanted = self._api.legacy.validate_blobs(repo.repo_id, repo.kind, [{"oid": file.sha256, "size": file.size}])
        if address := wanted.get(file.sha256):  # or else the hub holds it already
            with WatchedFile(path, partial(report_upload, progress, name, file.size)) as stream:
                self._api.legacy.upload_blob(address, stream, file.size)
        return {"type": "lfs", "size": file.size, "sha256": file.sha256}

    def _require_reachable(self) -> None:
        """Fails within seconds in an outage. The client alone retries a dead endpoint for over a minute."""
        if reason := call_with_timeout(PROBE_SECONDS, self.title, partial(_probe, str(self._config.endpoint))):
            raise HubUnreachableError(f"{self.title} cannot be reached ({reason})")

    @contextmanager
    def _translated_errors(self, reading: Repo | None) -> Iterator[None]:
        """The client's own errors are not chained, since they may quote the token."""
        try:
            yield
        except (errors.HubError, requests.RequestException) as error:
            for name, failure in error.failed_files.items() if isinstance(error, errors.FileDownloadError) else ():
                if reading and (status := getattr(failure, "status_code", None)) in (401, 403, 404):
                    refusal = f"{self.title} does not serve it (HTTP {status})"
                    raise RepoUnavailableError(f"{reading.repo_id} lists {name}, but {refusal}") from None
            status = getattr(error, "status_code", None)
            reason = first_line(getattr(error, "message", None) or error, self.token)
            if not isinstance(error, errors.APIError) or error.retryable or status in (408, 429) or _is_busy(error):
                if not isinstance(error, errors.APIError):
                    reason = describe_network_error(error, self.token)
                pause = getattr(error, "retry_after", None)
                raise HubUnreachableError(f"{self.title} failed ({reason})", pause) from None
            if reading is None and isinstance(error, errors.AuthenticationError):
                advice = f"Check --hub_token or {self.token_variable}"
                raise HubRefusedError(f"{self.title} refused the token ({reason}). {advice}") from None
            if reading is None:
                raise HubRefusedError(f"{self.title} refused with HTTP {status} ({reason})") from None
            if isinstance(error, errors.AuthenticationError | errors.PermissionDeniedError):
                advice = f"a private repo needs {self.token_variable}"
                raise RepoUnavailableError(f"{self.title} refused access to {reading.repo_id} ({advice})") from None
            place = f"{reading.repo_id} at {reading.revision or DEFAULT_REVISION!r}"
            raise RepoUnavailableError(f"{place} was not found on {self.title}") from None


def _probe(url: str) -> str | None:
    """Returns why `url` gives no usable answer, if it gives none. Sends no token.

    It uses the client's HTTP library, so that both trust the same certificates and take the same proxy.
    """
    try:
        with requests.get(url, timeout=2 * PROBE_SECONDS, stream=True) as response:
            return f"HTTP {response.status_code}" if response.status_code >= 500 else None
    except (OSError, ValueError) as error:  # requests' own errors are among these
        return describe_network_error(error)


def _is_busy(error: errors.APIError) -> bool:
    body = error.response_body if isinstance(error.response_body, dict) else {}
    has_code = str(body.get("Code", body.get("code"))) == BUSY_CODE
    return has_code or (error.status_code in (400, 409) and BUSY_WORDS.search(error.message) is not None)


def _drop_stale_model_files(cache: Path, listed: Collection[str]) -> None:
    """Deletes cached weights that the repo has since replaced, which the cache's one folder for a branch would keep."""
    for name in list_relative_files(cache):
        if name not in listed and name.endswith((*LARGE_SUFFIXES, ".index.json", "config.json")):
            (cache / name).unlink(missing_ok=True)
