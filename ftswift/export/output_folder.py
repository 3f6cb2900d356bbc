"""An export's folder: it appears atomically, and replaces only what an earlier export wrote."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ftswift.storage.file_names import EXPORT_LIST, unused_path
from ftswift.storage.lock import lock_folder
from ftswift.utils.durable_writes import flush_file, flush_folder
from ftswift.utils.errors import FtswiftError
from ftswift.utils.json_files import read_json
from ftswift.utils.permissions import apply_umask
from ftswift_hub.base import list_relative_files
from ftswift_hub.file_hashes import LocalFile

HASHED_UP_TO = 2**24


def find_foreign_files(folder: Path) -> list[str]:
    """Returns the folder's files that no export wrote, or that have been edited since."""
    listed = read_json(folder / EXPORT_LIST, "remove the folder") if (folder / EXPORT_LIST).is_file() else {}
    hashes, exported = listed.get("sha256", {}), {EXPORT_LIST, *listed.get("files", ())}
    return [
        name
        for name in _entries(folder)
        if name not in exported or (name in hashes and LocalFile(folder / name).sha256 != hashes[name])
    ]


@contextmanager
def atomic_output_folder(target: Path, *, overwrite: bool, is_private: bool) -> Iterator[Path]:
    """Yields an empty folder, and renames it to `target` when the block ends.

    The scratch folder has a fixed name, so that the next export clears what a killed one left.
    """
    scratch = target.with_name(f".{target.name}.ftswift")
    draft, displaced = scratch / "draft", scratch / "displaced"
    scratch.mkdir(parents=True, exist_ok=True)
    with lock_folder(scratch):
        try:
            shutil.rmtree(draft, ignore_errors=True)
            _delete_or_restore(displaced, target)
            draft.mkdir()
            yield draft
            apply_umask(list(draft.rglob("*.safetensors")))
            _write_file_list(draft, is_private)
            if target.exists():
                target.rename(displaced)  # first, so that nothing can arrive after the check
            if in_the_way := find_foreign_files(displaced) if overwrite else _entries(displaced):
                displaced.rename(target)
                raise FtswiftError(
                    f"{target / in_the_way[0]} appeared or changed during the export, so that folder is left as it is. "
                    f"The result is in {draft.rename(unused_path(target))}."
                )
            draft.rename(target)
            flush_folder(target.parent)
        finally:
            _delete_or_restore(displaced, target)
            shutil.rmtree(scratch, ignore_errors=True)


def _delete_or_restore(displaced: Path, target: Path) -> None:
    """Deletes a displaced export once its successor is in place, or else restores it.

    Another's file is never deleted.
    """
    if not displaced.exists():
        return
    if target.exists() and not find_foreign_files(displaced):
        shutil.rmtree(displaced)
    else:
        displaced.rename(unused_path(target))


def _write_file_list(draft: Path, is_private: bool) -> None:
    files = {name: LocalFile(draft / name) for name in list_relative_files(draft)}
    hashes = {name: file.sha256 for name, file in files.items() if file.size <= HASHED_UP_TO}
    content = {"files": list(files), "sha256": hashes, "private": is_private}
    (draft / EXPORT_LIST).write_text(json.dumps(content) + "\n", encoding="utf-8")
    for path in draft.rglob("*"):
        (flush_file if path.is_file() else flush_folder)(path)
    flush_folder(draft)


def _entries(folder: Path) -> list[str]:
    """Lists the folder's files, and its links whatever they point to."""
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(path.relative_to(folder).as_posix() for path in paths)
