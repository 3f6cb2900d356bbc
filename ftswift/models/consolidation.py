"""Consolidating a sharded checkpoint into plain safetensors, without holding the whole model."""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from ftswift.models.stored_format import plan_stored_tensors
from ftswift.models.unloaded_weights import index_unloaded_weights
from ftswift.models.weight_writer import write_safetensors
from ftswift.storage.file_names import MODEL_SHARDS, TRAINING_STATE
from ftswift.storage.lookup import find_final_model, is_sharded
from ftswift.storage.manifest import Manifest, list_checkpoint_files
from ftswift.storage.shard_files import ShardFolder
from ftswift.utils import disk_space
from ftswift.utils.errors import FtswiftError, InputError, one_line
from ftswift.utils.json_files import read_json

FILE_BYTES = 5 * 10**9


def consolidate(checkpoint: Path, folder: Path) -> None:
    """Writes a sharded checkpoint's model into `folder`, as stock transformers loads it."""
    shards = ShardFolder.open(checkpoint / MODEL_SHARDS)
    needed = sum(tensor.shape.numel() * tensor.dtype.itemsize for tensor in shards.values())
    folder.mkdir(parents=True, exist_ok=True)
    if 0 < (free := disk_space.free_bytes(folder)) < needed:
        raise InputError(
            f"As plain safetensors, {checkpoint} needs {disk_space.format_size(needed)}, and {folder.parent} has "
            f"{disk_space.format_size(free)} free. Free some space there, or export it to another disk."
        )
    for name in _own_files(checkpoint):
        if not TRAINING_STATE.fullmatch(name):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(checkpoint / name, folder / name)
    if shards.index.get("converted"):
        _convert_in_another_process(checkpoint, folder)
    else:
        _write_weights(shards, folder, None)
    index_unloaded_weights(folder)


@contextmanager
def plain_model(folder: Path, scratch: Path | None = None) -> Iterator[Path]:
    """Yields a folder with the same model as plain safetensors.

    For a sharded checkpoint that is the run's final model, or else a temporary copy. The copy is in `scratch` if given,
    which the next call clears after a kill.
    """
    if found := find_final_model(folder) if is_sharded(folder) else folder:
        yield found
        return
    with ExitStack() as stack:
        if scratch is None:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ftswift-")))
        else:
            stack.enter_context(FileLock(scratch.with_suffix(".lock")))
            stack.callback(shutil.rmtree, scratch, ignore_errors=True)
            shutil.rmtree(scratch, ignore_errors=True)
        consolidate(folder, scratch)
        yield scratch


def _own_files(checkpoint: Path) -> list[str]:
    """A download of only the model lacks some that the manifest lists."""
    present = list_checkpoint_files(checkpoint)
    listed = Manifest.read_if_intact(checkpoint)
    return [name for name in present if listed is None or name in listed.files]


def _write_weights(shards: ShardFolder, folder: Path, model: Any | None) -> None:
    write_safetensors(plan_stored_tensors(model, shards, lambda name: shards[name].read()), folder, FILE_BYTES)


def _convert_in_another_process(checkpoint: Path, folder: Path) -> None:
    """Converting needs a model without weights. Building one changes torch's globals, and under ZeRO-3 is collective.

    The process has a folder of its own, so that it harms nothing if it outlives a killed run.
    """
    with tempfile.TemporaryDirectory(dir=folder) as own:
        command = [sys.executable, "-P", "-m", __name__, str(checkpoint.absolute()), own]
        # In its own session, a stop signal to the job leaves it to finish, as it does the save.
        child = subprocess.run(command, capture_output=True, text=True, start_new_session=True, check=False)
        if child.returncode:
            reason = child.stderr.strip().rpartition("\n")[2] or f"its process ended with {child.returncode}"
            raise FtswiftError(f"{checkpoint} could not be written as plain safetensors: {reason}")
        for file in Path(own).iterdir():
            file.rename(folder / file.name)


def _convert(checkpoint: Path, folder: Path) -> None:
    import transformers

    model = None  # remote code has no conversions but those of old names, which it loads either way
    if model_class := getattr(transformers, read_json(checkpoint / "config.json")["architectures"][0], None):
        with torch.device("meta"):
            model = model_class(model_class.config_class.from_pretrained(checkpoint))
    _write_weights(ShardFolder.open(checkpoint / MODEL_SHARDS), folder, model)


if __name__ == "__main__":
    try:
        _convert(*map(Path, sys.argv[1:]))
    except (OSError, FtswiftError) as error:
        sys.exit(one_line(error, 1000))
