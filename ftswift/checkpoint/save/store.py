"""Adding checkpoints to a run's folder and deleting them, atomically, so that a `checkpoint-N` is always complete.

All else happens in the scratch folder: `saving/` holds the checkpoint being written, `replaced/` the one that it
replaces, and `removing/` those being deleted. Each enters or leaves the run by one rename.
"""

import logging
import os
import shutil
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from itertools import takewhile
from pathlib import Path

from ftswift.checkpoint.save.rotation import checkpoints_to_delete
from ftswift.storage.checkpoint_list import (
    SavedCheckpoint,
    best_checkpoint_name,
    list_checkpoints,
    sort_by_save_order,
)
from ftswift.storage.file_names import CHECKPOINT_NAME, MANIFEST_FILE, SCRATCH_FOLDER, unused_path
from ftswift.storage.holds import unless_held
from ftswift.storage.lock import lock_folder
from ftswift.storage.manifest import FileHashes, Manifest, hash_files, list_checkpoint_files
from ftswift.utils import durable_writes
from ftswift.utils.errors import one_line
from ftswift.utils.permissions import UnreadableError, apply_umask

logger = logging.getLogger(__name__)

FLUSH_THREADS = 16

FileStamp = tuple[str, int, int]
"""A file's name, size and modification time."""


class CheckpointStore:
    """The checkpoints in one run's folder: it stages, publishes, rotates and removes them."""

    def __init__(self, run_dir: Path) -> None:
        self.run_dir = run_dir
        self.damaged: set[str] = set()
        """Names that were found damaged, for rotation to take first."""
        self._scratch = run_dir / SCRATCH_FOLDER
        self.staging_folder = self._scratch / "saving"
        self._kept: set[str] = set()
        self._listed: dict[tuple[str, int], SavedCheckpoint] = {}
        self._foreign_folders: dict[str, set[FileStamp]] = {}
        """Folders that are named like checkpoints and are not, with the files that they had."""
        self._is_open = False

    @contextmanager
    def open(self) -> Iterator[None]:
        """Creates and locks the folder for the block. Folders that it created are removed again if they stay empty."""
        if self._is_open:
            yield
            return
        absolute = self.run_dir.absolute()
        with ExitStack() as stack:
            new_folders = list(takewhile(lambda folder: not folder.exists(), (absolute, *absolute.parents)))
            stack.callback(_remove_empty, new_folders)
            self.run_dir.mkdir(parents=True, exist_ok=True)
            stack.enter_context(lock_folder(self.run_dir))
            try:
                durable_writes.check_file_system(self._scratch, self.run_dir)
            finally:
                self._clear_scratch()
            for folder in new_folders:
                durable_writes.flush_folder(folder.parent)
            self._is_open, self._listed = True, {}
            stack.callback(setattr, self, "_is_open", False)
            yield

    def begin(self, resumed: Path | None) -> list[str]:
        """Records what in the folder is not this run's, and returns the names of an earlier run's to keep."""
        self._record_foreign_folders()
        checkpoints = list_checkpoints(self.run_dir)
        newest = next((saved.manifest for saved in reversed(checkpoints) if saved.manifest), None)
        self._kept = set(newest.kept) if newest else set()
        if resumed and not (resumed.name in self._kept and resumed.resolve().parent == self.run_dir.resolve()):
            return []
        earlier_run = [saved for saved in checkpoints if saved.folder.name not in self._kept]
        if not earlier_run:
            return []
        try:
            last = next(
                (saved for saved in reversed(earlier_run) if not saved.find_damage(only_weights=True)), earlier_run[-1]
            )
            wanted = [last.folder.name, best_checkpoint_name(last.try_read_state() or {})]
        except UnreadableError:  # then any of them may be the best or the last intact one
            wanted = [saved.folder.name for saved in earlier_run]
        names = [saved.folder.name for saved in earlier_run if saved.folder.name in wanted]
        self._kept.update(names)
        return names

    @contextmanager
    def staging(self) -> Iterator[Path]:
        """Yields an empty folder to write a checkpoint in. Whatever is not published is removed."""
        try:
            self.staging_folder.mkdir(parents=True)
            yield self.staging_folder
        finally:
            self._clear_scratch()

    def publish(
        self, staged: Path, *, step: int, resumable: bool, metric: str | None, hashes: FileHashes | None = None
    ) -> Path:
        """Writes the manifest of a staged checkpoint, flushes it, and renames it into the run. Returns its new path.

        `hashes` are of the files that are hashed and flushed already.
        """
        target = self.run_dir / staged.name
        if target.is_dir() and not SavedCheckpoint.from_folder(target).is_checkpoint:
            _keep_other_files(target, staged, self._foreign_folders.get(target.name, set()))
        self._free_name(target)
        sequence, unnumbered = 0, {}
        for saved in self._list_folders():
            if saved.manifest:
                sequence = saved.manifest.sequence
            elif saved.is_checkpoint and saved.folder != target:
                unnumbered[saved.folder.name] = sequence
        now = datetime.now(UTC).isoformat(timespec="microseconds")
        manifest = Manifest(
            step=step,
            sequence=sequence + 1,
            saved_at=now,
            resumable=resumable,
            metric=metric,
            unnumbered=unnumbered,
            kept=sorted(name for name in self._kept if (self.run_dir / name).is_dir()),
        )
        write_manifest(staged, manifest, hashes)
        self.move_in(staged)
        self._record_foreign_folders()
        return target

    def copy_in(self, checkpoint: Path, name: str) -> None:
        """Copies another run's checkpoint into this run, with the modes of new files."""
        with self.staging() as staging:
            staged = shutil.copytree(checkpoint, staging / name, copy_function=shutil.copyfile)
            for folder in (staged, *filter(Path.is_dir, staged.rglob("*"))):
                shutil.copymode(staging, folder)
            for file in staged.rglob("*"):
                durable_writes.flush_file(file) if file.is_file() else durable_writes.flush_folder(file)
            durable_writes.flush_folder(staged)
            self._free_name(self.run_dir / name)
            self.move_in(staged)

    def rotate(self, limit: int | None, protected: Collection[str]) -> None:
        """Deletes the checkpoints over `limit` that `rotation.py` picks. A failure only warns.

        One that another command is reading stays until the next rotation.
        """
        listed = list_checkpoints(self.run_dir) if limit and limit > 0 else ()  # afresh, since this deletes
        ours = (saved for saved in listed if not (saved.folder.is_symlink() or saved.unreadable))
        names = [saved.folder.name for saved in ours if saved.folder.name not in self._kept]
        try:
            for name in checkpoints_to_delete(names, limit, protected=protected, damaged=self.damaged):
                with unless_held(self.run_dir / name) as is_free:
                    if is_free:
                        self._move_out(name, "removing")
                    else:
                        logger.info("%s stays for now, since another command is reading it.", name)
            self._clear_scratch()
        except OSError as error:
            # The new checkpoint is safe, and the next rotation tries again.
            logger.warning("An old checkpoint in %s could not be deleted: %s.", self.run_dir, one_line(error))

    def remove(self, folder: Path) -> None:
        """Deletes a checkpoint, or another folder directly inside the run's."""
        self._move_out(folder.name, "removing")
        self._clear_scratch()

    def set_aside(self, name: str) -> None:
        """Renames a checkpoint to `<name>-kept`, which no save replaces and no rotation deletes."""
        kept_path = unused_path(self.run_dir / f"{name}-kept")
        (self.run_dir / name).rename(kept_path)
        durable_writes.flush_folder(self.run_dir)
        logger.info("The %s that was in %s before this run is now %s.", name, self.run_dir, kept_path.name)

    def move_in(self, staged: Path) -> None:
        """Renames a flushed folder into the run, in place of any of the same name."""
        target = self.run_dir / staged.name
        if os.path.lexists(target):
            self._move_out(target.name, "replaced")
        staged.rename(target)
        durable_writes.flush_folder(self.run_dir)
        self.damaged.discard(target.name)

    def _list_folders(self) -> list[SavedCheckpoint]:
        """Lists as `list_checkpoint_folders` does, but reads each manifest once, so that many slow no save."""
        with os.scandir(self.run_dir) as entries:
            keys = [
                (each.name, each.inode()) for each in entries if CHECKPOINT_NAME.fullmatch(each.name) and each.is_dir()
            ]
        found = {key: self._listed.get(key) or SavedCheckpoint.from_folder(self.run_dir / key[0]) for key in keys}
        self._listed = {key: saved for key, saved in found.items() if saved.manifest}
        return sort_by_save_order(list(found.values()))

    def _record_foreign_folders(self) -> None:
        others = (saved.folder for saved in self._list_folders() if not saved.is_checkpoint)
        self._foreign_folders = {folder.name: file_stamps(folder) for folder in others}

    def _free_name(self, target: Path) -> None:
        is_foreign = target.name in {*self._kept, *self._foreign_folders} or target.is_file()
        if os.path.lexists(target) and (is_foreign or SavedCheckpoint.from_folder(target).unreadable):
            self.set_aside(target.name)
        self._kept.discard(target.name)
        self._foreign_folders.pop(target.name, None)

    def _move_out(self, name: str, place: str) -> None:
        (self._scratch / place).mkdir(parents=True, exist_ok=True)
        (self.run_dir / name).rename(self._scratch / place / name)
        self._listed = {key: saved for key, saved in self._listed.items() if key[0] != name}  # inodes are reused
        if place == "removing":
            durable_writes.flush_folder(self.run_dir)  # or a power cut could bring the name back without its files

    def _clear_scratch(self) -> None:
        for displaced in (self._scratch / "replaced").glob("*"):
            if not os.path.lexists(self.run_dir / displaced.name):  # its replacement never arrived
                displaced.rename(self.run_dir / displaced.name)
        for outgoing in (*(self._scratch / "replaced").glob("*"), *(self._scratch / "removing").glob("*")):
            self._rescue_added_files(outgoing)
        if self._scratch.exists():
            shutil.rmtree(self._scratch)

    def _rescue_added_files(self, checkpoint: Path) -> None:
        """Moves aside the files that the manifest does not list, since someone else put them there."""
        if checkpoint.is_symlink() or (manifest := SavedCheckpoint.from_folder(checkpoint).manifest) is None:
            return
        if added := [name for name in list_checkpoint_files(checkpoint) if name not in manifest.files]:
            kept_path = unused_path(self.run_dir / f"{checkpoint.name}-kept")
            for name in added:
                (kept_path / name).parent.mkdir(parents=True, exist_ok=True)
                (checkpoint / name).rename(kept_path / name)
            logger.info("The files that were added to %s are now in %s.", checkpoint.name, kept_path)


def write_manifest(folder: Path, manifest: Manifest, known: FileHashes | None = None) -> None:
    """Lists the folder's files in its manifest, and flushes everything to disk. Hashing overlaps the flush.

    The `known` files are hashed and flushed already.
    """
    known = known or {}
    names = [name for name in list_checkpoint_files(folder) if name not in known]
    apply_umask(folder / name for name in names if name.endswith(".safetensors"))
    with ThreadPoolExecutor(FLUSH_THREADS) as pool:
        flushes = [pool.submit(durable_writes.flush_file, folder / name) for name in names]
        text = replace(manifest, files=dict(sorted((known | hash_files(folder, names)).items()))).to_json()
        durable_writes.write_text_atomically(folder / MANIFEST_FILE, text)
        for flush in flushes:
            flush.result()
    for parent in {folder, *((folder / name).parent for name in names)}:
        durable_writes.flush_folder(parent)


def file_stamps(folder: Path) -> set[FileStamp]:
    """Returns the name, size and modification time of each file in the folder."""
    found = {name: (folder / name).stat() for name in list_checkpoint_files(folder)}
    return {(name, status.st_size, status.st_mtime_ns) for name, status in found.items()}


def _keep_other_files(target: Path, staged: Path, earlier: set[FileStamp]) -> None:
    """Adds what a subclass wrote into `checkpoint-N` before the Trainer did.

    The `earlier` files are not the subclass's.
    """
    for name, *_ in file_stamps(target) - earlier:
        if not (staged / name).exists():
            (staged / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(target / name, staged / name)


def _remove_empty(folders: list[Path]) -> None:
    for folder in folders:
        if folder.is_dir() and not any(folder.iterdir()):
            folder.rmdir()
