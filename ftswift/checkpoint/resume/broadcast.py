"""Sending the main process's checkpoint to the machines that do not share its disk."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from ftswift.storage.file_names import MANIFEST_FILE, RECEIVED_FOLDER, TRAINER_STATE_FILE, is_weights_file
from ftswift.storage.manifest import list_checkpoint_files
from ftswift_backends.ranks import Ranks

CHUNK_BYTES = 2**26


@contextmanager
def broadcast_checkpoint(
    folder: Path, ranks: Ranks, run_dir: Path, purpose: str, *, only_weights: bool = False
) -> Iterator[Path]:
    """Gives `folder`, or a temporary copy in `run_dir` on each machine that does not see the same files there."""
    if ranks.size == 1:
        yield folder
        return
    listing = ranks.on_main_process(partial(_listing, folder))
    nodes_without_it = {node for node, sees in ranks.all_gather((ranks.node, _listing(folder) == listing)) if not sees}
    copy = run_dir / f"{RECEIVED_FOLDER}{purpose}_{ranks.node}" / folder.name
    receives = ranks.rank in nodes_without_it
    try:
        with ranks.together():
            if receives and copy.parent.exists():  # a kill left it
                shutil.rmtree(copy.parent)
        for name, size in listing["sizes"].items() if nodes_without_it else ():
            if not only_weights or name.endswith(".json") or is_weights_file(name):
                for start in range(0, size or 1, CHUNK_BYTES):
                    chunk = ranks.on_main_process(partial(_read, folder / name, start))
                    with ranks.together():
                        if receives:
                            _append(copy / name, chunk)
        yield copy if ranks.node in nodes_without_it else folder
        ranks.all_gather(None)  # until all have done with it
    finally:
        if receives and copy.parent.exists():
            shutil.rmtree(copy.parent)


def _listing(folder: Path) -> dict[str, Any]:
    try:
        sizes = {name: (folder / name).stat().st_size for name in list_checkpoint_files(folder)}
        identifying = [name for name in (MANIFEST_FILE, TRAINER_STATE_FILE) if (folder / name).is_file()]
        sizes |= {name: (folder / name).stat().st_size for name in identifying}
        return {"sizes": sizes, "contents": [(folder / name).read_bytes() for name in identifying[:1]]}
    except OSError:
        return {"sizes": {}}  # as on a shared disk that shows the folder late


def _read(file: Path, start: int) -> bytes:
    with file.open("rb") as opened:
        opened.seek(start)
        return opened.read(CHUNK_BYTES)


def _append(file: Path, chunk: bytes) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("ab") as opened:
        opened.write(chunk)
