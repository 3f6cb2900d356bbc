"""Recording which repo a folder came from, and checking whether it is out of date."""

import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from ftswift_hub.base import HubError, RemoteFile, Repo
from ftswift_hub.choice import open_hub
from ftswift_hub.file_hashes import LocalFile
from ftswift_hub.reachability import call_with_timeout

ORIGIN_FILE = ".ftswift_origin.json"
CHECK_SECONDS = 1.5
HASHED_UP_TO = 2**24
CACHE_FOLDERS = {
    "hf": re.compile(r".*/models--(?P<name>[^/]+)/snapshots/[0-9a-f]{40}"),
    "ms": re.compile(r".*/models/(?P<name>[^/]+--[^/]+)/snapshots/(?P<revision>[^/]+)"),
}


@dataclass(frozen=True)
class Origin:
    """The repo that a folder was downloaded from, and the path `inside` it."""

    repo: Repo
    inside: str
    hashes: dict[str, str]
    """The SHA-256 that files had when they came, where that is known."""
    is_private: bool = False


def record_origin(folder: Path, repo: Repo, inside: str, files: Mapping[str, RemoteFile], *, is_private: bool) -> None:
    """Records in `folder` where its files came from.

    Files that the repo has since dropped stay listed, so that a later sync may delete them.
    """
    hashes = {name: digest for name, digest in pulled_hashes(folder, repo).items() if (folder / name).is_file()}
    hashes |= {name: file.sha256 or LocalFile(folder / name).sha256 for name, file in files.items()}
    content = {"repo": asdict(repo), "inside": inside, "sha256": hashes, "private": is_private}
    (folder / ORIGIN_FILE).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def pulled_hashes(folder: Path, repo: Repo) -> dict[str, str]:
    """Returns the SHA-256 that each file had when it was pulled from any branch of `repo`."""
    origin = find_origin(folder) if (folder / ORIGIN_FILE).is_file() else None
    return origin.hashes if origin and replace(origin.repo, revision=repo.revision) == repo else {}


def find_origin(folder: Path) -> Origin | None:
    """Returns where the folder came from, if it was pulled or lies in a client's cache."""
    try:
        content = json.loads((folder / ORIGIN_FILE).read_bytes())
        return Origin(Repo(**content["repo"]), content["inside"], dict(content["sha256"]), bool(content.get("private")))
    except (OSError, ValueError, KeyError, TypeError):
        pass  # it was not pulled by us, but may be in a client's cache
    for hub, pattern in CACHE_FOLDERS.items():
        if match := pattern.fullmatch(folder.absolute().as_posix()):
            # Hugging Face's cache names a large file's content by its SHA-256.
            blobs = {path.name: path.resolve().name for path in folder.iterdir() if path.is_symlink()}
            repo = Repo(hub, match["name"].replace("--", "/", 1), match.groupdict().get("revision"))
            return Origin(repo, "", {name: blob for name, blob in blobs.items() if len(blob) == 64})
    return None


def describe_outdated(folder: Path) -> str | None:
    """Names a file that has changed on the hub since the folder was downloaded.

    Returns None if none has, or if the hub does not answer at once.
    """
    if (origin := find_origin(folder)) is None or origin.inside:
        return None
    repo, hashes = origin.repo, origin.hashes
    try:
        hub = open_hub(repo.hub)
        changed = call_with_timeout(CHECK_SECONDS, hub.title, lambda: _changed(folder, hub.list_files(repo), hashes))
    except HubError:
        return None
    return f"{changed[0]} differs on {repo}" if changed else None


def _changed(folder: Path, remote: Mapping[str, RemoteFile], hashes: Mapping[str, str]) -> list[str]:
    def differs(name: str, file: RemoteFile) -> bool:
        if name in hashes and file.sha256:
            return hashes[name] != file.sha256
        local = LocalFile(folder / name)
        return local.size != file.size or (local.size <= HASHED_UP_TO and not local.matches(file))

    model_files = {name: file for name, file in remote.items() if not name.startswith(".") and not name.endswith(".md")}
    gone = [path.name for path in folder.glob("*.safetensors") if path.name not in remote]
    return gone + [name for name, file in model_files.items() if (folder / name).is_file() and differs(name, file)]
