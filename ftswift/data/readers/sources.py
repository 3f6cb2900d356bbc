"""Resolves a data set's name, as the user gave it, to its files."""

import glob
import io
import logging
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ftswift.arguments.dataset_values import InMemoryRows
from ftswift.data import cache
from ftswift.data.readers.file_type import SUFFIXES
from ftswift.data.readers.hub_datasets import choose_repo_files
from ftswift.data.readers.splits import SPLIT_WORDS, data_files, default_splits, files_of_first_split, is_in_split
from ftswift.utils.errors import InputError
from ftswift.utils.hubs import RepoFiles, is_repo_reference
from ftswift.utils.text_files import open_file

logger = logging.getLogger(__name__)

FINGERPRINT_BYTES = 2**20


@dataclass(frozen=True)
class LocalFile:
    """A data file on this machine, or one sheet of a workbook."""

    name: str
    path: Path
    sheet: str | None = None

    def open(self) -> io.BufferedReader:
        """Opens the file for reading bytes."""
        return open_file(self.path)

    @property
    def folder(self) -> Path:
        """The folder that its relative image paths start from. For a pipe, that is the working folder."""
        return self.path.absolute().parent if self.path.is_file() else Path.cwd()

    def fingerprint(self) -> Any:
        """Returns a cheap fingerprint: the file's size, and a hash of its first and last MiB."""
        with self.open() as file:
            start = file.read(FINGERPRINT_BYTES)
            size = file.seek(0, os.SEEK_END)
            file.seek(max(size - FINGERPRINT_BYTES, 0))
            return size, cache.hash_content(start + file.read())


@dataclass(frozen=True)
class HubFile:
    """A data file in a hub's repo, which is on disk only while it is open."""

    name: str
    repo: RepoFiles
    path_in_repo: str
    sheet: None = None

    def open(self) -> io.BufferedReader:
        """Downloads the file and opens it for reading bytes."""
        with tempfile.TemporaryDirectory(
            prefix="download-", dir=cache.get_folder(), ignore_cleanup_errors=True
        ) as scratch:
            return open_file(self.repo.fetch(self.path_in_repo.__eq__, Path(scratch)) / self.path_in_repo)

    def fingerprint(self) -> Any:
        """Returns the file's entry in the repo's listing, as its fingerprint."""
        return self.repo.listing.get(self.path_in_repo)


Source = LocalFile | HubFile | InMemoryRows


def parse_spec(spec: str) -> tuple[Path, int | None]:
    """Splits `file#500` into the path and the row count, unless a file has that very name."""
    literal_path = Path(spec).expanduser()
    name, mark, count = spec.rpartition("#")
    if not mark or os.path.lexists(literal_path):
        return literal_path, None
    path = Path(name).expanduser()
    if count.isdecimal() and int(count) > 0:
        return path, int(count)
    if os.path.lexists(path):
        raise InputError(f"{spec}: after # comes the number of rows to take, 1 or more, as in {name}#500.")
    return literal_path, None


def find_sources(spec: str, *, for_training: bool, streaming: bool = False) -> list[Source]:
    """Returns the sources that a path, folder, glob, `book.xlsx:Sheet` or hub reference names."""
    if isinstance(spec, InMemoryRows):
        return [spec]
    if not spec.strip():
        raise InputError("A data file's name is empty; check the variable or key that should hold it.")
    path = parse_spec(spec)[0]
    if is_repo_reference(spec):
        files, chosen = choose_repo_files(path.as_posix(), for_training=for_training)
        if streaming:
            return [HubFile(f"{files.repo}/{name}", files, name) for name in chosen]
        root = files.fetch(set(chosen).__contains__)
        return [LocalFile(f"{files.repo}/{name}", root / name) for name in chosen]
    if os.path.lexists(path):
        return _local(_in_folder(path, for_training) if path.is_dir() else [path])
    book, colon, sheet = str(path).rpartition(":")
    if colon and os.path.lexists(book):
        return [LocalFile(book, Path(book), sheet)]
    if any(character in str(path) for character in "*?["):
        matches = [Path(name) for name in sorted(glob.glob(str(path), recursive=True))]  # noqa: PTH207
        if matches := [match for match in matches if match.is_file() and not match.name.startswith("~$")]:
            return _local(matches)
    on_hub = f" For a data set on a hub, write hf:{path} or ms:{path}." * (len(path.parts) == 2 and not path.suffix)
    raise InputError(f"{path}: no such file. Check the path; it is read from {Path.cwd()}.{on_hub}")


def _local(paths: list[Path]) -> list[Source]:
    return [LocalFile(str(path), path) for path in paths]


def _in_folder(folder: Path, for_training: bool) -> list[Path]:
    """Lists a folder's data files, without those named for another split, so that test rows are never trained on."""
    names = data_files(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    if not names:
        raise InputError(f"{folder} holds no data file ({', '.join(SUFFIXES)}, or one of them in gzip).")
    chosen = files_of_first_split(names, default_splits(for_training=for_training))
    unnamed = [name for name in names if not any(is_in_split(name, split) for split in SPLIT_WORDS)]
    chosen = sorted(chosen + unnamed) if for_training else chosen or unnamed
    if not chosen:
        raise InputError(f"The files in {folder} are named for another split; name one, such as {folder / names[0]}.")
    if left_out := sorted({*names} - {*chosen}):
        logger.info("Leaving out %d file(s) in %s as of another split, such as %s.", len(left_out), folder, left_out[0])
    return [folder / name for name in chosen]
