"""Hugging Face, through `huggingface_hub`."""

import os
import re
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from email.utils import mktime_tz, parsedate_tz
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

import huggingface_hub
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, errors, hf_hub_url, try_to_load_from_cache
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, parse_ratelimit_headers
from huggingface_hub.utils._http import default_client_factory
from huggingface_hub.utils._runtime import is_xet_available
from typing_extensions import override

from ftswift_hub import xet
from ftswift_hub.base import (
    TITLES,
    Hub,
    HubError,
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
from ftswift_hub.file_hashes import WatchedFile
from ftswift_hub.tokens import clean_token

LISTING_SECONDS = 15
WATCHED_FROM_BYTES = 2**20
DOWNLOAD_THREADS = 8
NO_SUCH_ROUTE = (403, 404, 405, 501)
TRANSIENT = (408, 409, 412, 429)
Result = TypeVar("Result")


class HuggingFaceHub(Hub):
    """The `Hub` interface over `huggingface_hub`."""

    name = "hf"
    title = TITLES[name]
    token_variable = "HF_TOKEN"
    min_storing_seconds = 0.0
    can_move_tags = True

    def __init__(self, token: str | None = None) -> None:
        # The client reads these two only when it is imported.
        endpoint, self._cache = os.environ.get("HF_ENDPOINT", "").rstrip("/") or None, os.environ.get("HF_HUB_CACHE")
        self._given_token = token
        self._api = HfApi(endpoint=endpoint, token=token)

    @property
    @override
    def token(self) -> str | None:
        return self._given_token or clean_token(huggingface_hub.get_token(), self.token_variable)

    @override
    def resolve(self, repo_id: str, revision: str | None) -> Snapshot:
        with self._translated_errors(repo_id, revision):
            info = self._api.model_info(repo_id, revision=revision, timeout=LISTING_SECONDS)
        return Snapshot(
            hub=self.name,
            repo_id=repo_id,
            revision=info.sha or revision or "main",
            requested_revision=revision,
            files=tuple(file.rfilename for file in info.siblings or ()),
        )

    @override
    def cached(self, repo_id: str, revision: str | None) -> Snapshot | None:
        with self._translated_errors(repo_id, revision):
            config = try_to_load_from_cache(repo_id, "config.json", cache_dir=self._cache, revision=revision)
        if not isinstance(config, str):
            return None
        folder = Path(config).parent
        return Snapshot(
            hub=self.name, repo_id=repo_id, revision=folder.name, files=list_relative_files(folder), cached_at=folder
        )

    @override
    def cached_folder(self, repo: Repo) -> Path | None:
        try:
            place = self._api.snapshot_download(
                repo.repo_id,
                repo_type=repo.kind,
                revision=repo.revision,
                allow_patterns=[],
                cache_dir=self._cache,
                local_files_only=True,
            )
        except errors.LocalEntryNotFoundError:
            return None
        return Path(place)

    @override
    def download(self, snapshot: Snapshot, files: Sequence[str]) -> Path:
        cached = self.cached(snapshot.repo_id, snapshot.requested_revision)
        if cached and cached.cached_at and cached.revision == snapshot.revision and set(files) <= set(cached.files):
            return cached.cached_at

        folder = self.fetch(Repo(self.name, snapshot.repo_id, snapshot.requested_revision), files, None)
        if folder.name == snapshot.revision:
            return folder
        return self.fetch(Repo(self.name, snapshot.repo_id, snapshot.revision), files, None)

    @override
    def is_immutable(self, revision: str | None) -> bool:
        return re.fullmatch("[0-9a-f]{40}", revision or "") is not None

    @override
    def url(self, repo: Repo) -> str:
        return f"{self._api.endpoint}/{'datasets/' * (repo.kind == 'dataset')}{repo.repo_id}"

    @override
    def username(self) -> str:
        with self._translated_errors("", None, writing=True):
            account = self._api.whoami()
        if account.get("auth", {}).get("accessToken", {}).get("role") == "read":
            raise HubRefusedError(f"The {self.title} token can only read. Make one that can write")
        return account["name"]

    @override
    def is_private(self, repo: Repo) -> bool | None:
        with self._translated_errors(repo.repo_id, None):
            try:
                return bool(self._api.repo_info(repo.repo_id, repo_type=repo.kind, timeout=LISTING_SECONDS).private)
            except errors.RepositoryNotFoundError:
                return None

    @override
    def create(self, repo: Repo, *, private: bool) -> str | None:
        with self._translated_errors(repo.repo_id, None, writing=True):
            # None leaves it to an organisation that makes its repos private.
            self._api.create_repo(repo.repo_id, repo_type=repo.kind, private=private or None, exist_ok=True)
        return None

    @override
    def require_branch(self, repo: Repo) -> None:
        branches, tags = self.list_refs(repo)
        if repo.revision in tags and repo.revision not in branches:  # a branch of its name would hide it
            raise tag_is_no_branch(repo)
        with self._translated_errors(repo.repo_id, repo.revision, writing=True):
            self._api.create_branch(repo.repo_id, branch=repo.revision or "main", repo_type=repo.kind, exist_ok=True)

    @override
    def list_refs(self, repo: Repo) -> tuple[list[str], list[str]]:
        with self._translated_errors(repo.repo_id, None):
            refs = self._api.list_repo_refs(repo.repo_id, repo_type=repo.kind)
        return [branch.name for branch in refs.branches], [tag.name for tag in refs.tags]

    @override
    def head(self, repo: Repo) -> str | None:
        with self._translated_errors(repo.repo_id, repo.revision):
            return self._commit_and_names(repo)[0]

    @override
    def set_tag(self, repo: Repo, tag: str, *, exists: bool) -> None:
        with self._translated_errors(repo.repo_id, repo.revision, writing=True):
            if exists:
                self._api.delete_tag(repo.repo_id, tag=tag, repo_type=repo.kind)
            self._api.create_tag(repo.repo_id, tag=tag, revision=repo.revision, repo_type=repo.kind)

    @override
    def list_files(self, repo: Repo) -> dict[str, RemoteFile]:
        with self._translated_errors(repo.repo_id, repo.revision):
            # Asked first because it fails at once in an outage, which the listing does not.
            commit, names = self._commit_and_names(repo)
            try:
                tree = list(
                    self._api.list_repo_tree(repo.repo_id, recursive=True, revision=commit, repo_type=repo.kind)
                )
            except errors.HfHubHTTPError as error:
                if error.response.status_code not in NO_SUCH_ROUTE:
                    raise
                # Some mirrors serve files and a repo's info, but list no folders.
                return dict(zip(names, _in_threads(partial(self._describe, repo, commit), names), strict=True))
        return {
            entry.path: RemoteFile(entry.size, entry.lfs.sha256)
            if entry.lfs
            else RemoteFile(entry.size, None, entry.blob_id)
            for entry in tree
            if isinstance(entry, huggingface_hub.hf_api.RepoFile)
        }

    @override
    def fetch(self, repo: Repo, names: Collection[str], folder: Path | None) -> Path:
        """Downloads file by file, as transformers does: `snapshot_download` needs a folder listing, which mirrors may
        lack.
        """
        download = partial(
            self._api.hf_hub_download, repo.repo_id, repo_type=repo.kind, cache_dir=self._cache, local_dir=folder
        )
        names = sorted(names)
        with self._translated_errors(repo.repo_id, repo.revision):
            commit = repo.revision if self.is_immutable(repo.revision) else self._commit_and_names(repo)[0]
            paths = _in_threads(partial(download, revision=commit), names)
            if folder is not None:
                return folder
            if commit != repo.revision:
                # Only a download by branch name teaches the cache that name, which offline runs need.
                download(names[0], revision=repo.revision)
        return Path(str(paths[0])).parents[len(PurePosixPath(names[0]).parts) - 1]

    def _commit_and_names(self, repo: Repo) -> tuple[str | None, list[str]]:
        info = self._api.repo_info(repo.repo_id, revision=repo.revision, repo_type=repo.kind, timeout=LISTING_SECONDS)
        return info.sha or repo.revision, [file.rfilename for file in getattr(info, "siblings", None) or ()]

    def _describe(self, repo: Repo, commit: str | None, name: str) -> RemoteFile:
        """Reads a file's size and its ETag, which is the hash that the listing would give."""
        url = hf_hub_url(repo.repo_id, name, repo_type=repo.kind, revision=commit, endpoint=self._api.endpoint)
        file = self._api.get_hf_file_metadata(url=url, timeout=LISTING_SECONDS)
        if file.size is None or file.etag is None:
            raise errors.FileMetadataError(name)
        return RemoteFile(file.size, file.etag) if len(file.etag) == 64 else RemoteFile(file.size, None, file.etag)

    @override
    def commit(
        self, repo: Repo, adds: Mapping[str, Path], deletes: Collection[str], message: str, progress: ProgressLogger
    ) -> str | None:
        with self._translated_errors(repo.repo_id, repo.revision, writing=True), ExitStack() as stack:
            additions = [self._addition(name, path, progress, stack) for name, path in adds.items()]
            if is_xet_available():
                headers = build_hf_headers(token=self.token)
                xet.upload_large_files(self._api.endpoint, headers, repo, additions, progress)
            # The client's threads would share one handle for equal files, such as the root's and a checkpoint's.
            opened = [each for each in additions if isinstance(each.path_or_fileobj, WatchedFile)]
            copies = Counter(each.upload_info.sha256 for each in opened)
            for each in opened:
                if copies[each.upload_info.sha256] > 1:
                    self._api.preupload_lfs_files(repo.repo_id, [each], repo_type=repo.kind, revision=repo.revision)
            return self._api.create_commit(
                repo.repo_id,
                [*additions, *map(CommitOperationDelete, deletes)],
                commit_message=message,
                repo_type=repo.kind,
                revision=repo.revision,
            ).oid

    @override
    def configure_upload_process(self) -> None:
        os.environ.update(xet.UPLOAD_SETTINGS)
        huggingface_hub.set_client_factory(_client_that_raises_rate_limits)

    def _addition(self, name: str, path: Path, progress: ProgressLogger, stack: ExitStack) -> CommitOperationAdd:
        if is_xet_available() or path.stat().st_size < WATCHED_FROM_BYTES:  # Xet reads files by itself
            return CommitOperationAdd(name, path)
        file = stack.enter_context(WatchedFile(path, partial(progress, "worked", name)))
        addition = CommitOperationAdd(name, file)
        _ = addition.upload_info.sha256  # read now, so that later reads are the upload's
        file.on_read = partial(report_upload, progress, name, addition.upload_info.size)
        return addition

    @contextmanager
    def _translated_errors(self, repo_id: str, revision: str | None, *, writing: bool = False) -> Iterator[None]:
        try:
            yield
        except HubError:
            raise
        except Exception as error:
            # A failed large file is a RuntimeError around the real error.
            cause = error.__cause__ if type(error) is RuntimeError and error.__cause__ else error
            if (translated := self._translate(cause, repo_id, revision, writing)) is None:
                raise
            raise translated from None  # the client's own error may quote the token

    def _translate(self, error: BaseException, repo_id: str, revision: str | None, writing: bool) -> HubError | None:
        if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
            error = error.__cause__  # the client calls every failed download a lost connection
        if isinstance(error, errors.FileMetadataError):
            return HubRefusedError(f"{self._api.endpoint} does not serve files as {self.title} does. Check HF_ENDPOINT")
        if isinstance(error, errors.HfHubHTTPError):
            status, reason = error.response.status_code, _server_message(error)
            if failure := self._status_error(status, reason, _requested_pause(error.response), writing):
                return failure
        elif answer := xet.status_in(error):
            status, reason = answer[0], f"{answer[1]}, from its Xet storage"
            unserved = f"{self.title} lists a file of {repo_id}, but does not serve it (HTTP {status} {reason})"
            return self._status_error(status, reason, None, writing) or RepoUnavailableError(unserved)
        if _is_network_failure(error) or (writing and type(error) is RuntimeError):  # the latter is Xet's
            return HubUnreachableError(f"{self.title} cannot be reached ({describe_network_error(error, self.token)})")
        if isinstance(error, errors.RevisionNotFoundError):
            return RepoUnavailableError(f"{repo_id} has no revision {revision!r} on {self.title}")
        if isinstance(error, errors.GatedRepoError):
            return RepoUnavailableError(f"{repo_id} is gated on {self.title} (accept its terms there and set HF_TOKEN)")
        if isinstance(error, errors.HFValidationError):
            return RepoUnavailableError(f"{repo_id} is not a name that {self.title} allows")
        if isinstance(error, errors.RepositoryNotFoundError) and not writing:
            return RepoUnavailableError(f"{repo_id} was not found on {self.title} (a private repo needs HF_TOKEN)")
        if isinstance(error, errors.HfHubHTTPError) and "/resolve/" in (path := error.response.request.url.path):
            name, status = path.partition("/resolve/")[2].partition("/")[2], error.response.status_code
            return RepoUnavailableError(f"{repo_id} lists {name}, but {self.title} does not serve it (HTTP {status})")
        if isinstance(error, errors.HfHubHTTPError):
            refusal = f"or access to it was refused (HTTP {error.response.status_code})"
            return RepoUnavailableError(f"{repo_id} was not found on {self.title}, {refusal}")
        if isinstance(error, ValueError) and writing:  # such as a README's invalid metadata
            return HubRefusedError(f"{self.title} refused: {first_line(' '.join(str(error).split()), self.token)}")
        return None

    def _status_error(self, status: int, reason: str | None, pause: float | None, writing: bool) -> HubError | None:
        """Returns the error for an HTTP status, or None for a refused read, whose message depends on what was read."""
        detail = f" ({first_line(reason, self.token)})" if reason else ""
        if status in TRANSIENT or status >= 500:
            wait = f", and asks to wait {pause:.0f} s" if pause else ""
            return HubUnreachableError(f"{self.title} answered with HTTP {status}{detail}{wait}", pause)
        if not writing:
            return None
        if status == 401:
            advice = f"Check --hub_token or {self.token_variable}"
            return HubRefusedError(f"{self.title} refused the token{detail}. {advice}")
        return HubRefusedError(f"{self.title} refused with HTTP {status}{detail or ' (no reason given)'}")


def _in_threads(call: Callable[[str], Result], names: Sequence[str]) -> list[Result]:
    pool = ThreadPoolExecutor(DOWNLOAD_THREADS)
    try:
        return list(pool.map(call, names))
    finally:
        pool.shutdown(cancel_futures=True)


def _client_that_raises_rate_limits() -> Any:
    """Returns an HTTP client on which a 429 is an error. The stock one waits in silence, which looks like a hang."""

    def check(response: Any) -> None:
        if response.status_code == 429:
            response.read()
            hf_raise_for_status(response)

    client = default_client_factory()
    client.event_hooks["response"].append(check)
    return client


def _server_message(error: errors.HfHubHTTPError) -> str | None:
    # `whoami` wraps the error in one without the message.
    return error.server_message or getattr(error.__cause__, "server_message", None)


def _requested_pause(response: Any) -> float | None:
    """Returns the seconds that the hub asks to wait: the longer of `Retry-After` and a spent `RateLimit`'s reset."""
    pauses: list[float] = []
    if (limit := parse_ratelimit_headers(response.headers)) and not limit.remaining:
        pauses.append(limit.reset_in_seconds + 1)  # it is rounded down
    if (retry_after := response.headers.get("Retry-After", "")).isdecimal():
        pauses.append(float(retry_after))
    elif date := parsedate_tz(retry_after):
        pauses.append(max(mktime_tz(date) - time.time(), 0))
    return max(pauses, default=None)


def _is_network_failure(error: BaseException) -> bool:
    if isinstance(error, errors.OfflineModeIsEnabled | errors.LocalEntryNotFoundError | ConnectionError | TimeoutError):
        return True
    # Matched by name: huggingface_hub 1.x raises httpx's class, 2.x that of httpx2.
    return any(base.__name__ == "TransportError" for base in type(error).__mro__)
