"""Checking a checkpoint that has no manifest, by the structure of its files."""

import json
import zipfile
from pathlib import Path

from safetensors import SafetensorError, safe_open

from ftswift.storage.file_names import (
    ADAPTER_CONFIG,
    MODEL_SHARDS,
    OPTIMIZER_FILE,
    RANK0_RNG_FILE,
    RNG_FILE,
    SCHEDULE_FILE,
    SHARD_INDEX,
    TRAINER_STATE_FILE,
    WEIGHTS_NAME,
)
from ftswift.storage.manifest import DamageError
from ftswift.utils.permissions import UnreadableError, reading, require_readable

STATE_KEYS: dict[str, type | tuple[type, ...]] = {
    "global_step": int,
    "max_steps": int,
    "epoch": (int, float),
    "log_history": list,
}


def check(folder: Path, *, contents: bool, only_weights: bool) -> None:
    """Raises `DamageError` if a file that the checkpoint needs is missing or cannot be parsed. torch's files carry
    their own checksums, which `contents` checks. safetensors has none, so only a wrong length shows.
    """
    weights = [path for depth in ("*", "*/*") for path in folder.glob(depth) if WEIGHTS_NAME.fullmatch(path.name)]
    weights += folder.glob(f"{MODEL_SHARDS}/{SHARD_INDEX}")  # its chunks are checked as they are read
    if not weights:
        raise DamageError("it has no weights")
    needed = weights + [path.with_name(ADAPTER_CONFIG) for path in weights if path.name.startswith("adapter_model")]
    if not only_weights:
        rng_file = RANK0_RNG_FILE if (folder / RANK0_RNG_FILE).exists() else RNG_FILE
        optimizer_state = [folder / name for name in (OPTIMIZER_FILE, SCHEDULE_FILE, rng_file)]
        needed += [folder / TRAINER_STATE_FILE, *(optimizer_state if any(map(Path.exists, optimizer_state)) else [])]
    for path in needed:
        name = path.relative_to(folder).as_posix()
        require_readable(path)
        if not path.is_file():
            raise DamageError(f"{name} is missing")
        try:
            with reading(path):
                _open(path, contents)
        except UnreadableError:
            raise
        except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile, SafetensorError) as error:
            raise DamageError(f"{name} cannot be parsed") from error


def _open(path: Path, contents: bool) -> None:
    if path.suffix == ".json":
        content = json.loads(path.read_text("utf-8"))
        if path.name == TRAINER_STATE_FILE and not all(
            isinstance(content[key], kind) for key, kind in STATE_KEYS.items()
        ):
            raise DamageError(f"{TRAINER_STATE_FILE} is not a Trainer's state")
        for shard in content["weight_map"].values() if path.name.endswith(".index.json") else []:
            if not (path.parent / shard).is_file():
                raise DamageError(f"{shard} is missing")
    elif path.suffix == ".safetensors":
        with safe_open(path, "numpy"):
            pass
    else:
        with zipfile.ZipFile(path) as archive:
            if contents and archive.testzip() is not None:
                raise DamageError(f"{path.name} has changed")
