"""The upload queue on disk: for each repo, a folder of pushes that have not been delivered.

A push holds links to its files, so it outlives their rotation. It is added, claimed and removed by one rename each.
"""

import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, Self

from filelock import FileLock

from ftswift_hub.base import HubRefusedError, Repo, list_relative_files
from ftswift_hub.file_hashes import LocalFile
from ftswift_hub.tags import Tag

FORMAT_VERSION = 1
TARGET_FILE, PUSH_FILE, STATUS_FILE, QUEUED_FILE = "target.json", "push.json", "news.json", "queued.json"
CLAIMED = ".sending"

Content = Path | bytes


@dataclass(frozen=True)
class Target:
    """A repo to push to, and how. The field names are the keys of `target.json`."""

    repo: Repo
    private: bool | None = None
    strategy: str | None = None
    """The `--push_hub_strategy`, kept so that a later process can go on with it."""
    named: bool = True
    """False for a default name, which must not replace another run's model."""
    found_private: bool | None = None
    """What the hub last said of the repo."""
    tag: Tag | None = None
    """For the push of the result. It is stored with that push alone, and is no key of `target.json`."""

    @property
    def is_private(self) -> bool:
        """Says whether the repo is private, by the user's choice or else by the hub's last answer."""
        return bool(self.private or (self.private is None and self.found_private))


@dataclass(frozen=True, kw_only=True)
class Push:
    """One queued commit: a folder with its files and `push.json`."""

    folder: Path
    message: str
    places: tuple[str, ...]
    """The repo's folders that it fills anew, "" for the root. With none, it only copies and deletes."""
    deletes: tuple[str, ...] = ()
    run: str = ""
    """The id of the run whose model it holds."""
    tag: Tag | None = None

    @classmethod
    def from_folder(cls, folder: Path) -> Self:
        """Reads a queued push."""
        content = json.loads((folder / PUSH_FILE).read_bytes())
        places, deletes = tuple(content["places"]), tuple(content["deletes"])
        run, tag = content.get("run", ""), Tag(**content["tag"]) if "tag" in content else None
        return cls(folder=folder, message=content["message"], places=places, deletes=deletes, run=run, tag=tag)

    def files(self) -> dict[str, Path]:
        """Returns the local file for each path in the repo."""
        return {name: self.folder / "files" / name for name in list_relative_files(self.folder / "files")}

    def require_intact(self, on_read: Callable[[str, int], None]) -> None:
        """Raises if a file is gone or has changed: a disk clean-up may take weights, and damage to a checkpoint reaches
        its hard links.
        """
        content, files = json.loads((self.folder / PUSH_FILE).read_bytes()), self.files()
        advice = "Delete it, and push the run to its repo again"
        if lost := set(content.get("files", ())) - files.keys():
            raise HubRefusedError(f"{self.folder} has lost {min(lost)}. {advice}")
        for name, digest in content.get("xxh3_128", {}).items():
            if LocalFile(files[name], partial(on_read, name)).xxh3_128() != digest:
                raise HubRefusedError(f"{self.folder} is damaged: {name} has changed. {advice}")


@dataclass(frozen=True)
class Delivery:
    """Where a push arrived. The field names are keys of `news.json`."""

    commit: str | None
    """None where the hub's client does not tell."""
    tag: str | None = None
    tag_error: str | None = None
    """Why the tag that was asked for is not there. Such a push leaves the queue, or it would hold up all others."""


class UploadQueue:
    """The undelivered pushes to one repo, in a folder that several processes may share."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @classmethod
    def list_in(cls, queue_dir: Path) -> list[Self]:
        """Returns the queue of each repo under a run's upload folder."""
        return [cls(path.parent) for path in sorted(queue_dir.glob(f"*/{TARGET_FILE}"))]

    @classmethod
    def open(cls, queue_dir: Path, target: Target) -> Self:
        """Returns the repo's queue, creating it if need be.

        A repo has only one, even if its owner was unknown before.
        """
        known = next((each for each in cls.list_in(queue_dir) if each.is_for(target.repo)), None)
        if known is None:
            folders = (queue_dir / f"{target.repo.hub}-{number}" for number in count(1))
            known = cls(next(folder for folder in folders if not (folder / TARGET_FILE).exists()))
            known.folder.mkdir(parents=True, exist_ok=True)
        else:
            before = known.target
            repo = target.repo if "/" in target.repo.repo_id else before.repo
            target = replace(
                target,
                repo=repo,
                private=before.private if target.private is None else target.private,
                found_private=before.found_private if target.found_private is None else target.found_private,
            )
        known.write_target(target)
        return known

    @property
    def target(self) -> Target:
        """Reads the queue's `target.json`."""
        try:
            content = json.loads((self.folder / TARGET_FILE).read_bytes())
            if content.pop("format_version") > FORMAT_VERSION:
                raise HubRefusedError(f"{self.folder} was written by a newer ftswift; upgrade to open it")
            return Target(**content | {"repo": Repo(**content["repo"])})
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise HubRefusedError(f"{self.folder} is damaged. Delete it, and push the run again") from error

    def is_for(self, repo: Repo) -> bool:
        """Says whether this is the queue of `repo`."""
        return _same_repo(self.target.repo, repo)

    def write_target(self, target: Target) -> None:
        """Replaces the queue's `target.json`."""
        stored = {name: value for name, value in asdict(target).items() if name != "tag"}
        _replace_json(self.folder / TARGET_FILE, {"format_version": FORMAT_VERSION, **stored})

    def pending(self) -> list[Push]:
        """Returns the undelivered pushes, oldest first, the one being sent included."""
        while True:
            try:
                return [Push.from_folder(folder) for folder in self._push_folders()]
            except FileNotFoundError as error:
                if Path(error.filename).parent.exists() and not Path(error.filename).exists():
                    raise HubRefusedError(f"{self.folder} is damaged. Delete it, and push the run again") from error
            except (ValueError, KeyError, TypeError) as error:
                raise HubRefusedError(f"{self.folder} is damaged. Delete it, and push the run again") from error

    def add(
        self,
        files: Mapping[str, Content],
        message: str,
        *,
        places: tuple[str, ...],
        deletes: tuple[str, ...] = (),
        durable: bool = True,
        run: str = "",
        digests: Mapping[str, str] | None = None,
        tag: Tag | None = None,
    ) -> None:
        """Queues a push of hard links to `files`, and drops the waiting pushes that it supersedes.

        A file that cannot be linked is copied if `durable`, and else only pointed to. `digests` are XXH3-128 hashes.
        """
        with FileLock(self.folder / "adding.lock"):
            draft = self.folder / "draft"
            shutil.rmtree(draft, ignore_errors=True)
            try:
                (draft / "files").mkdir(parents=True)
                for name, content in files.items():
                    _link_or_copy(content, draft / "files" / name, durable)
                push: dict[str, Any] = {"message": message, "places": places, "deletes": deletes, "files": list(files)}
                push |= {"run": run, "xxh3_128": dict(digests or {})} | ({"tag": asdict(tag)} if tag else {})
                _write(draft / PUSH_FILE, json.dumps(push).encode())
                number = max((int(folder.stem) for folder in self._push_folders()), default=0) + 1
                draft.rename(self.folder / f"{number:06}")
                _replace_json(self.folder / QUEUED_FILE, {"at": datetime.now(UTC).isoformat()})
            finally:
                shutil.rmtree(draft, ignore_errors=True)
        self._drop_superseded()

    def claim(self) -> Push | None:
        """Marks the oldest push that is not superseded as being sent, and returns it.

        Only the process that holds the sending lock may call this.
        """
        for folder in self.folder.glob(f"*{CLAIMED}"):
            folder.rename(folder.with_suffix(""))
        self._drop_superseded()
        for push in self.pending():
            with suppress(FileNotFoundError):  # a newer push has just displaced it
                return replace(push, folder=push.folder.rename(push.folder.with_suffix(CLAIMED)))
        return None

    def remove(self, push: Push) -> None:
        """Deletes a push from the queue."""
        with suppress(FileNotFoundError):  # the upload process has just claimed it
            push.folder.rename(push.folder.with_name(f"spent-{push.folder.stem}-{os.urandom(4).hex()}"))
        for spent in self.folder.glob("spent-*"):
            shutil.rmtree(spent, ignore_errors=True)

    def status(self) -> dict[str, Any]:
        """Returns `delivered`, `delivered_at` and `Delivery` of the last push to arrive, and any later `error`."""
        return _read_status(self.folder / STATUS_FILE)

    def queued_at(self) -> datetime | None:
        """Returns when the last push was added."""
        moment = _read_status(self.folder / QUEUED_FILE).get("at")
        return datetime.fromisoformat(moment) if moment else None

    def record_delivery(self, push: Push, delivery: Delivery) -> None:
        """Records that a push has arrived, which clears the last error."""
        now = datetime.now(UTC).isoformat(timespec="seconds")
        _replace_json(self.folder / STATUS_FILE, {"delivered": push.message, "delivered_at": now, **asdict(delivery)})

    def record_error(self, error: str) -> None:
        """Records the last error, for `ftswift hub status`."""
        _replace_json(self.folder / STATUS_FILE, self.status() | {"error": error})

    def _push_folders(self) -> list[Path]:
        return sorted(path for path in self.folder.iterdir() if path.stem.isdecimal())

    def _drop_superseded(self) -> None:
        for push in list(_superseded(self.pending())):
            if push.folder.suffix != CLAIMED:
                self.remove(push)


def _superseded(pushes: list[Push]) -> Iterator[Push]:
    filled_later: set[str] = set()
    for push in reversed(pushes):
        if push.places and filled_later.issuperset(push.places) and push.tag is None:
            yield push
        filled_later.update(push.places)


def _same_repo(one: Repo, other: Repo) -> bool:
    names = (one.repo_id, other.repo_id)
    if not all("/" in name for name in names):
        names = (one.repo_id.rpartition("/")[2], other.repo_id.rpartition("/")[2])
    return names[0] == names[1] and (one.hub, one.revision, one.kind) == (other.hub, other.revision, other.kind)


def _link_or_copy(content: Content, path: Path, durable: bool) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, bytes):
        _write(path, content)
        return
    try:
        path.hardlink_to(content.resolve())
    except OSError:  # another file system, or one without links
        if durable or os.name == "nt":
            shutil.copyfile(content, path)
        else:
            path.symlink_to(content.resolve())


def _read_status(path: Path) -> dict[str, Any]:
    """Reads a status file. No push depends on one, so a damaged file counts as none."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return {}


def _write(path: Path, content: bytes) -> None:
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def _replace_json(path: Path, content: Mapping[str, Any]) -> None:
    draft = path.with_suffix(f".{os.getpid()}")
    try:
        _write(draft, json.dumps(content, indent=2).encode() + b"\n")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
