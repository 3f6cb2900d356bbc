"""From what the user named to the files behind it."""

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
from ftswift.data.readers.splits import SPLIT_WORDS, data_files, names_split, of_first_split, usual_splits
from ftswift.utils.errors import InputError
from ftswift.utils.hubs import RepoFiles, is_repo_reference
from ftswift.utils.text_files import open_file

logger = logging.getLogger(__name__)

SKETCHED_BYTES = 2**20


@dataclass(frozen=True)
class LocalFile:
    name: str
    path: Path
    sheet: str | None = None

    def open(self) -> io.BufferedReader:
        return open_file(self.path)

    @property
    def folder(self) -> Path:
        """Where its images' paths start. A pipe has none of its own."""
        return self.path.absolute().parent if self.path.is_file() else Path.cwd()

    def sketch(self) -> Any:
        """What tells it from another file, without reading it all."""
        with self.open() as file:
            start = file.read(SKETCHED_BYTES)
            size = file.seek(0, os.SEEK_END)
            file.seek(max(size - SKETCHED_BYTES, 0))
            return size, cache.hash_of(start + file.read())


@dataclass(frozen=True)
class HubFile:
    """Is on disk only while it is open."""

    name: str
    repo: RepoFiles
    inside: str
    sheet: None = None

    def open(self) -> io.BufferedReader:
        with tempfile.TemporaryDirectory(prefix="download-", dir=cache.folder(), ignore_cleanup_errors=True) as scratch:
            return open_file(self.repo.fetch(self.inside.__eq__, Path(scratch)) / self.inside)

    def sketch(self) -> Any:
        return self.repo.listing.get(self.inside)


Source = LocalFile | HubFile | InMemoryRows


def parse_spec(spec: str) -> tuple[Path, int | None]:
    """`file#500` gives the file and 500, unless a file has that very name."""
    whole = Path(spec).expanduser()
    name, mark, count = spec.rpartition("#")
    if not mark or os.path.lexists(whole):
        return whole, None
    path = Path(name).expanduser()
    if count.isdecimal() and int(count) > 0:
        return path, int(count)
    if os.path.lexists(path):
        raise InputError(f"{spec}: after # comes the number of rows to take, 1 or more, as in {name}#500.")
    return whole, None


def find_sources(spec: str, *, for_training: bool, streaming: bool = False) -> list[Source]:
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
    """Without the files that are named for another split, so that a folder's test rows are never trained on."""
    names = data_files(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    if not names:
        raise InputError(f"{folder} holds no data file ({', '.join(SUFFIXES)}, or one of them in gzip).")
    chosen = of_first_split(names, usual_splits(for_training=for_training))
    unnamed = [name for name in names if not any(names_split(name, split) for split in SPLIT_WORDS)]
    chosen = sorted(chosen + unnamed) if for_training else chosen or unnamed
    if not chosen:
        raise InputError(f"The files in {folder} are named for another split; name one, such as {folder / names[0]}.")
    if left_out := sorted({*names} - {*chosen}):
        logger.info("Leaving out %d file(s) in %s as of another split, such as %s.", len(left_out), folder, left_out[0])
    return [folder / name for name in chosen]
