"""One attempt at a push: compare with the repo, commit what differs, and check that it arrived. See also `retry.py`."""

import json
import re
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path, PurePosixPath

from ftswift_hub.base import Hub, HubRefusedError, HubUnreachableError, ProgressLogger, RemoteFile, Repo
from ftswift_hub.file_hashes import LocalFile
from ftswift_hub.readme import README, is_replaceable
from ftswift_hub.tags import place_tag
from ftswift_hub.upload_queue import Delivery, Push, Target

ATTRIBUTES = ".gitattributes"
LEDGER = "ftswift_pushed.json"
"""In the repo: the weights that we put there, and their run, so that any machine can tell what it may replace."""
LARGE_SUFFIXES = (".safetensors", ".bin", ".pt")
# A config goes with its weights: left beside a merged model, an adapter's would be applied a second time.
MODEL_PART = re.compile(r".*\.(safetensors|bin)(\.index\.json)?|(adapter_)?config\.json")
MAX_INEFFECTIVE_COMMITS = 3


class PushSender:
    """Sends one push. It is kept across attempts, so that files are hashed once."""

    def __init__(self, hub: Hub, target: Target, progress: ProgressLogger, notify: Callable[[str], None]) -> None:
        self._hub, self._repo, self._progress, self._notify = hub, target.repo, progress, notify
        self._is_named = target.named
        self._local: dict[str, LocalFile] = {}
        self._ineffective_commits = 0

    def attempt(self, push: Push, on_plan: Callable[[int], None]) -> Delivery:
        """Makes one attempt, and tells `on_plan` the bytes to send.

        It starts from the repo's listing, since a commit whose answer was lost may have landed.
        """
        commit = self._commit(push, on_plan)
        if push.tag is None:
            return Delivery(commit)
        try:
            place_tag(self._hub, self._repo, push.tag, commit, self._notify)
        except HubRefusedError as refusal:
            return Delivery(commit, tag_error=str(refusal))
        return Delivery(commit, push.tag.name)

    def _commit(self, push: Push, on_plan: Callable[[int], None]) -> str | None:
        if not self._local:
            push.require_intact(partial(self._progress, "checked"))
            files = push.files().items()
            self._local = {name: LocalFile(path, partial(self._progress, "hashed", name)) for name, path in files}
        remote, wanted = self._hub.list_files(self._repo), dict(self._local)
        with tempfile.TemporaryDirectory() as scratch:
            current = self._read_small_files(remote, Path(scratch, "held"))
            rewritten = {ATTRIBUTES: _attributes(current.get(ATTRIBUTES, b""), wanted)}
            deletes = [name for name in push.deletes if name in remote]
            if push.places:
                if not self._is_named and _run_id_in_ledger(current.get(LEDGER), remote) not in (None, push.run):
                    raise other_run_error(self._repo)
                if (
                    README in current
                    and is_replaceable(wanted[README].path.read_bytes())
                    and not is_replaceable(current[README])
                ):
                    del wanted[README]
                rewritten[LEDGER], deletes = _update_ledger(current.get(LEDGER), push, wanted, remote)
            for name, content in rewritten.items():
                Path(scratch, name).write_bytes(content)
                if content:
                    wanted[name] = LocalFile(Path(scratch, name))
            adds = {name: file for name, file in wanted.items() if not file.matches(remote.get(name))}
            if not adds and not deletes:
                return self._hub.head(self._repo)
            on_plan(sum(file.size for file in adds.values()))
            paths = {name: file.path for name, file in adds.items()}
            commit = self._hub.commit(self._repo, paths, deletes, push.message, self._progress)
            self._check_arrival(adds, deletes)
        if push.places and deletes:
            self._notify(f"Removed from {self._repo}, as stale: {', '.join(deletes)}.")
        return commit

    def _read_small_files(self, remote: Mapping[str, RemoteFile], folder: Path) -> dict[str, bytes]:
        names = [name for name in (ATTRIBUTES, LEDGER) if name in remote]
        if README in remote and README in self._local and not self._local[README].matches(remote[README]):
            names.append(README)
        if names:
            self._hub.fetch(self._repo, names, folder)
        if not all((folder / name).is_file() and LocalFile(folder / name).matches(remote[name]) for name in names):
            raise HubUnreachableError(f"{self._hub.title} served other files than it listed")
        return {name: (folder / name).read_bytes() for name in names}

    def _check_arrival(self, adds: Mapping[str, LocalFile], deletes: list[str]) -> None:
        remote = self._hub.list_files(self._repo)
        wrong = [name for name, file in adds.items() if not file.matches(remote.get(name))]
        if wrong := wrong + [name for name in deletes if name in remote]:
            self._ineffective_commits += 1
            problem = f"{self._hub.title} accepted the commit, but {wrong[0]} in {self._repo} is not as it was sent"
            if self._ineffective_commits >= MAX_INEFFECTIVE_COMMITS:
                raise HubRefusedError(f"{problem}. Check whether the repo's .gitignore leaves it out")
            raise HubUnreachableError(problem)


def find_run_id(hub: Hub, repo: Repo) -> str | None:
    """Returns the id of the run whose model is in the repo: None if there is no model, "" if its run is unknown."""
    remote = hub.list_files(repo)
    with tempfile.TemporaryDirectory() as scratch:
        ledger = (hub.fetch(repo, [LEDGER], Path(scratch)) / LEDGER).read_bytes() if LEDGER in remote else None
    return _run_id_in_ledger(ledger, remote)


def other_run_error(repo: Repo) -> HubRefusedError:
    """Returns the error for a default repo name that holds another run's model."""
    return HubRefusedError(
        f"{repo} holds another run's model, and was chosen only by the folder's name. Name a repo: another, or this "
        f"one to replace that model (--hub_model_id {repo}, or ftswift hub push DIR {repo})"
    )


def _run_id_in_ledger(ledger: bytes | None, remote: Mapping[str, RemoteFile]) -> str | None:
    if not any(name.endswith((*LARGE_SUFFIXES, ".gguf", ".pth", ".onnx")) for name in remote):
        return None
    try:
        return str(json.loads(ledger or b"")["run"])
    except (ValueError, KeyError, TypeError):
        return ""


def _attributes(current: bytes, wanted: Mapping[str, LocalFile]) -> bytes:
    """Returns the new `.gitattributes`: the repo's lines, the folder's, and any that the weights still need."""
    lines = current.splitlines()
    if ATTRIBUTES in wanted:
        lines += [line for line in wanted[ATTRIBUTES].path.read_bytes().splitlines() if line not in lines]
    tracked = {line.split()[0] for line in lines if b"filter=lfs" in line}
    for suffix in LARGE_SUFFIXES:
        if (pattern := f"*{suffix}".encode()) not in tracked and any(name.endswith(suffix) for name in wanted):
            lines.append(pattern + b" filter=lfs diff=lfs merge=lfs -text")
    return current if lines == current.splitlines() else b"\n".join(lines) + b"\n"


def _update_ledger(
    current: bytes | None, push: Push, wanted: Mapping[str, LocalFile], remote: Mapping[str, RemoteFile]
) -> tuple[bytes, list[str]]:
    """Returns the new ledger, and the files that this push makes stale.

    One that someone has replaced since is theirs.
    """
    places = _read_ledger(current)
    stale = []
    for place in push.places:
        names = [name for name in wanted if _place_of(name, push.places) == place]
        if not any(name.endswith(LARGE_SUFFIXES) for name in names):
            continue  # with no weights to take their place, the old ones stay
        now = {name: wanted[name] for name in names if place or MODEL_PART.fullmatch(PurePosixPath(name).name)}
        for name, (sha256, git_id) in places.get(place, {}).items():
            if (
                name not in wanted
                and name in remote
                and (remote[name].sha256 == sha256 or remote[name].git_id == git_id)
            ):
                stale.append(name)
        places[place] = {
            name: [file.sha256, file.git_id("sha1") if file.size < 2**24 else ""] for name, file in now.items()
        }
    # A numbered checkpoint is pushed once, and would only make the ledger grow.
    kept = {place: files for place, files in places.items() if not place.startswith("checkpoint-")}
    content = {"format_version": 1, "places": kept, "run": push.run}
    return json.dumps(content, indent=1, sort_keys=True).encode() + b"\n", stale


def _read_ledger(current: bytes | None) -> dict[str, dict[str, list[str]]]:
    try:
        places = json.loads(current or b"")["places"]
        return {
            place: {name: [sha256, git_id] for name, (sha256, git_id) in files.items()}
            for place, files in places.items()
        }
    except (ValueError, KeyError, TypeError, AttributeError):
        return {}  # without a ledger nothing counts as ours, so nothing is removed


def _place_of(name: str, places: tuple[str, ...]) -> str:
    first = name.partition("/")[0]
    return first if first in places else ""
