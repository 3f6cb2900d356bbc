"""Uploading over Xet, Hugging Face's default transfer for large files.

`create_commit` would do this itself, but it tells only its progress bars how many bytes have gone, and it loses the
hub's reason for refusing an upload token. So the files are sent first, in the same way, and it only commits them.
"""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from huggingface_hub import CommitOperationAdd
from huggingface_hub._commit_api import _fetch_upload_modes
from huggingface_hub.utils import get_session, hf_raise_for_status
from huggingface_hub.utils._xet import get_xet_session, xet_headers_without_auth

from ftswift_hub.base import ProgressLogger, Repo

UPLOAD_SETTINGS = {
    # It runs from a request's start, so its 300 s cut off every 64 MB block on a slow link. We watch the bytes instead.
    "HF_XET_CLIENT_READ_TIMEOUT": "24h",
    # Its retries report nothing, and by default last for minutes, which would look like a hub that never answers.
    "HF_XET_CLIENT_RETRY_MAX_DURATION": "4s",
}
STATUS = re.compile(r"HTTP status (?:client|server) error \((\d{3}) ([^)]*)\)")


def upload_large_files(
    endpoint: str,
    headers: dict[str, str],
    repo: Repo,
    additions: Sequence[CommitOperationAdd],
    progress: ProgressLogger,
) -> None:
    """Uploads the files that the hub counts as large, and marks them so that `create_commit` does not send them."""
    revision = quote(repo.revision or "main", safe="")
    rules = next((Path(str(each.path_or_fileobj)) for each in additions if each.path_in_repo == ".gitignore"), None)
    ignored = rules.read_bytes().decode() if rules else None
    _fetch_upload_modes(additions, repo.kind, repo.repo_id, headers, revision, endpoint, gitignore_content=ignored)
    large = [each for each in additions if each._upload_mode == "lfs" and not each._should_ignore]
    if not large:
        return

    token_url = f"{endpoint}/api/{repo.kind}s/{repo.repo_id}/xet-write-token/{revision}"
    hf_raise_for_status(response := get_session().get(token_url, headers=headers))
    access = response.json()
    with get_xet_session().new_upload_commit(
        endpoint=access["casUrl"],
        token=access["accessToken"],
        token_expiry_unix_secs=access["exp"],
        token_refresh_url=token_url,
        token_refresh_headers=headers,
        custom_headers=xet_headers_without_auth(headers),
        progress_callback=_ProgressReporter(large, progress),
    ) as upload:
        handles = [upload.start_upload_file(each.path_or_fileobj) for each in large]
    for addition, handle in zip(large, handles, strict=True):
        addition.upload_info.sha256 = bytes.fromhex(handle.result().xet_info.sha256)
        addition._is_uploaded = True


def status_in(error: BaseException) -> tuple[int, str] | None:
    """Returns the HTTP status and its phrase from one of Xet's errors, which carry them only in their text."""
    match = STATUS.search(str(error))
    return (int(match[1]), match[2]) if match else None


class _ProgressReporter:
    """Passes on what has changed. Xet calls it on a timer, and counts bytes that the hub already holds as sent."""

    def __init__(self, files: Sequence[CommitOperationAdd], progress: ProgressLogger) -> None:
        self._names = {each.path_or_fileobj: each.path_in_repo for each in files}
        self._total = self._left = sum(each.upload_info.size for each in files)
        self._sent: dict[Any, int] = {}
        self._progress = progress

    def __call__(self, _group: Any, items: Mapping[Any, Any]) -> None:
        for key, item in items.items():
            if (new := item.bytes_completed - self._sent.get(key, 0)) > 0:
                self._sent[key], self._left = item.bytes_completed, self._left - new
                self._progress("sent", self._names[item.item_name], item.bytes_completed)
                if not self._left:
                    self._progress("storing", "", self._total)
