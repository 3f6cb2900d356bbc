"""Hugging Face, through `huggingface_hub`."""

import glob
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import HfApi, errors, snapshot_download, try_to_load_from_cache

from ftswift_hub.base import HubUnreachableError, RepoUnavailableError, Snapshot, files_under, first_line

LISTING_SECONDS = 15


class HuggingFaceHub:
    name = "hf"
    title = "Hugging Face"

    def resolve(self, repo_id: str, revision: str | None) -> Snapshot:
        with self._translated_errors(repo_id, revision):
            info = HfApi().model_info(repo_id, revision=revision, timeout=LISTING_SECONDS)
        return Snapshot(
            hub=self.name,
            repo_id=repo_id,
            revision=info.sha or revision or "main",
            requested_revision=revision,
            files=tuple(file.rfilename for file in info.siblings or ()),
        )

    def cached(self, repo_id: str, revision: str | None) -> Snapshot | None:
        with self._translated_errors(repo_id, revision):
            config = try_to_load_from_cache(repo_id, "config.json", revision=revision)
        if not isinstance(config, str):
            return None
        folder = Path(config).parent
        return Snapshot(
            hub=self.name, repo_id=repo_id, revision=folder.name, files=files_under(folder), cached_at=folder
        )

    def download(self, snapshot: Snapshot, files: Sequence[str]) -> Path:
        cached = self.cached(snapshot.repo_id, snapshot.requested_revision)
        if cached and cached.cached_at and cached.revision == snapshot.revision and set(files) <= set(cached.files):
            return cached.cached_at

        def fetch(revision: str | None) -> Path:
            patterns = [glob.escape(name) for name in files]
            return Path(snapshot_download(snapshot.repo_id, revision=revision, allow_patterns=patterns))

        with self._translated_errors(snapshot.repo_id, snapshot.revision):
            # Only a download by branch name teaches the cache that name, which offline runs need.
            folder = fetch(snapshot.requested_revision)
            return folder if folder.name == snapshot.revision else fetch(snapshot.revision)

    def is_immutable(self, revision: str | None) -> bool:
        return re.fullmatch("[0-9a-f]{40}", revision or "") is not None

    @contextmanager
    def _translated_errors(self, repo_id: str, revision: str | None) -> Iterator[None]:
        try:
            yield
        except errors.RevisionNotFoundError as error:
            raise RepoUnavailableError(f"{repo_id} has no revision {revision!r} on {self.title}") from error
        except errors.GatedRepoError as error:
            raise RepoUnavailableError(
                f"{repo_id} is gated on {self.title} (accept its terms there and set HF_TOKEN)"
            ) from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise RepoUnavailableError(
                f"{repo_id} was not found on {self.title} (a private repo needs HF_TOKEN)"
            ) from error
        except errors.HfHubHTTPError as error:
            status = error.response.status_code
            if status in (401, 403, 404):
                raise RepoUnavailableError(
                    f"{repo_id} was not found on {self.title}, or access to it was refused (HTTP {status})"
                ) from error
            raise HubUnreachableError(f"{self.title} answered with HTTP {status}") from error
        except Exception as error:
            if not _is_network_failure(error):
                raise
            raise HubUnreachableError(f"{self.title} cannot be reached ({first_line(error)})") from error


def _is_network_failure(error: Exception) -> bool:
    if isinstance(error, errors.OfflineModeIsEnabled | errors.LocalEntryNotFoundError):
        return True
    # Matched by name: huggingface_hub 1.x raises httpx's class, 2.x that of httpx2.
    return any(base.__name__ == "TransportError" for base in type(error).__mro__)
