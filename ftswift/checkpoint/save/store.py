"""Putting checkpoints into a run's folder and taking them out, so that a `checkpoint-N` is always whole.

All else happens in the scratch folder: `saving/` holds the checkpoint being written, `replaced/` the one
that it displaces, and `removing/` those being deleted. Each enters or leaves the run by one rename.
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
    list_checkpoint_folders,
    list_checkpoints,
)
from ftswift.storage.file_names import MANIFEST_FILE, SCRATCH_FOLDER, unused_path
from ftswift.storage.lock import lock_folder
from ftswift.storage.manifest import Manifest, hash_files, list_checkpoint_files
from ftswift.utils import durable_writes

logger = logging.getLogger(__name__)

FLUSHES_AT_ONCE = 16

FileStamp = tuple[str, int, int]
"""A file's name, size and time of change."""


class CheckpointStore:
    def __init__(self, run_dir: Path) -> None:
        self.run_dir = run_dir
        self.damaged: set[str] = set()
        """Names that were found damaged, for rotation to take first."""
        self._scratch = run_dir / SCRATCH_FOLDER
        self._kept: set[str] = set()
        self._strangers: dict[str, set[FileStamp]] = {}
        """Folders that are named like checkpoints and are not, with the files that they had."""
        self._is_open = False

    @contextmanager
    def open(self) -> Iterator[None]:
        """Takes the folder for this process. Folders made for it go again if nothing was put there."""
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
            self._is_open = True
            stack.callback(setattr, self, "_is_open", False)
            yield

    def begin(self, resumed: Path | None) -> list[str]:
        """Notes what in the folder is not this run's. Returns the checkpoints of an earlier run to keep."""
        self._note_strangers()
        checkpoints = list_checkpoints(self.run_dir)
        newest = next((saved.manifest for saved in reversed(checkpoints) if saved.manifest), None)
        self._kept = set(newest.kept) if newest else set()
        if resumed and not (resumed.name in self._kept and resumed.resolve().parent == self.run_dir.resolve()):
            return []
        theirs = [saved for saved in checkpoints if saved.folder.name not in self._kept]
        if not theirs:
            return []
        last = next((saved for saved in reversed(theirs) if not saved.find_damage(only_weights=True)), theirs[-1])
        wanted = (last.folder.name, best_checkpoint_name(last.try_read_state() or {}))
        names = [saved.folder.name for saved in theirs if saved.folder.name in wanted]
        self._kept.update(names)
        return names

    @contextmanager
    def staging(self) -> Iterator[Path]:
        """An empty folder to write a checkpoint in. Whatever is not published is removed."""
        try:
            (self._scratch / "saving").mkdir(parents=True)
            yield self._scratch / "saving"
        finally:
            self._clear_scratch()

    def publish(self, staged: Path, *, step: int, resumable: bool, metric: str | None) -> Path:
        target = self.run_dir / staged.name
        if target.is_dir() and not SavedCheckpoint.from_folder(target).is_checkpoint:
            _keep_other_files(target, staged, self._strangers.get(target.name, set()))
        self._make_way(target)
        sequence, unnumbered = 0, {}
        for saved in list_checkpoints(self.run_dir):
            if saved.manifest:
                sequence = saved.manifest.sequence
            elif saved.folder != target:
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
        write_manifest(staged, manifest)
        self._move_in(staged)
        self._note_strangers()
        return target

    def copy_in(self, checkpoint: Path, name: str) -> None:
        """Brings another run's checkpoint here, as it is."""
        with self.staging() as staging:
            staged = shutil.copytree(checkpoint, staging / name)
            for file in staged.rglob("*"):
                durable_writes.flush_file(file) if file.is_file() else durable_writes.flush_folder(file)
            durable_writes.flush_folder(staged)
            self._make_way(self.run_dir / name)
            self._move_in(staged)

    def rotate(self, limit: int | None, protected: Collection[str]) -> None:
        names = [saved.folder.name for saved in list_checkpoints(self.run_dir) if not saved.folder.is_symlink()]
        names = [name for name in names if name not in self._kept]
        try:
            for name in checkpoints_to_delete(names, limit, protected=protected, damaged=self.damaged):
                self._move_out(name, "removing")
            self._clear_scratch()
        except OSError as error:
            # The new checkpoint is safe, and the next rotation tries again.
            logger.warning("An old checkpoint in %s could not be deleted: %s.", self.run_dir, error)

    def remove(self, folder: Path) -> None:
        """Of a checkpoint, or another folder directly in the run's."""
        self._move_out(folder.name, "removing")
        self._clear_scratch()

    def set_aside(self, name: str) -> None:
        """Under a name that no save takes and no rotation sees."""
        spare = unused_path(self.run_dir / f"{name}-kept")
        (self.run_dir / name).rename(spare)
        durable_writes.flush_folder(self.run_dir)
        logger.info("The %s that was in %s before this run is now %s.", name, self.run_dir, spare.name)

    def _note_strangers(self) -> None:
        others = (saved.folder for saved in list_checkpoint_folders(self.run_dir) if not saved.is_checkpoint)
        self._strangers = {folder.name: file_stamps(folder) for folder in others}

    def _make_way(self, target: Path) -> None:
        is_anothers = target.name in {*self._kept, *self._strangers} or target.is_file()
        if is_anothers and os.path.lexists(target):
            self.set_aside(target.name)
        self._kept.discard(target.name)
        self._strangers.pop(target.name, None)

    def _move_in(self, staged: Path) -> None:
        target = self.run_dir / staged.name
        if os.path.lexists(target):
            self._move_out(target.name, "replaced")
        staged.rename(target)
        durable_writes.flush_folder(self.run_dir)
        self.damaged.discard(target.name)

    def _move_out(self, name: str, place: str) -> None:
        (self._scratch / place).mkdir(parents=True, exist_ok=True)
        (self.run_dir / name).rename(self._scratch / place / name)
        if place == "removing":
            durable_writes.flush_folder(self.run_dir)  # or a power cut could bring the name back without its files

    def _clear_scratch(self) -> None:
        for displaced in (self._scratch / "replaced").glob("*"):
            if not os.path.lexists(self.run_dir / displaced.name):  # its replacement never arrived
                displaced.rename(self.run_dir / displaced.name)
        for doomed in (*(self._scratch / "replaced").glob("*"), *(self._scratch / "removing").glob("*")):
            self._rescue_added_files(doomed)
        if self._scratch.exists():
            shutil.rmtree(self._scratch)

    def _rescue_added_files(self, checkpoint: Path) -> None:
        """Those that its manifest does not list are someone else's."""
        if checkpoint.is_symlink() or (manifest := SavedCheckpoint.from_folder(checkpoint).manifest) is None:
            return
        if added := [name for name in list_checkpoint_files(checkpoint) if name not in manifest.files]:
            spare = unused_path(self.run_dir / f"{checkpoint.name}-kept")
            for name in added:
                (spare / name).parent.mkdir(parents=True, exist_ok=True)
                (checkpoint / name).rename(spare / name)
            logger.info("The files that were added to %s are now in %s.", checkpoint.name, spare)


def write_manifest(folder: Path, manifest: Manifest) -> None:
    """Lists the folder's files in its manifest and flushes all to disk. Hashing runs while the disk is busy."""
    names = list_checkpoint_files(folder)
    with ThreadPoolExecutor(FLUSHES_AT_ONCE) as pool:
        flushes = [pool.submit(durable_writes.flush_file, folder / name) for name in names]
        text = replace(manifest, files=hash_files(folder, names)).to_json()
        durable_writes.write_text_atomically(folder / MANIFEST_FILE, text)
        for flush in flushes:
            flush.result()
    for parent in {folder, *((folder / name).parent for name in names)}:
        durable_writes.flush_folder(parent)


def file_stamps(folder: Path) -> set[FileStamp]:
    found = {name: (folder / name).stat() for name in list_checkpoint_files(folder)}
    return {(name, status.st_size, status.st_mtime_ns) for name, status in found.items()}


def _keep_other_files(target: Path, staged: Path, earlier: set[FileStamp]) -> None:
    """A subclass may write into `checkpoint-N` before the Trainer does. The `earlier` files are not from it."""
    for name, *_ in file_stamps(target) - earlier:
        if not (staged / name).exists():
            (staged / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(target / name, staged / name)


def _remove_empty(folders: list[Path]) -> None:
    for folder in folders:
        if folder.is_dir() and not any(folder.iterdir()):
            folder.rmdir()
