"""Downloading a checkpoint from a hub: `hf:owner/name`, or `hf:owner/name/checkpoint-50`."""

from pathlib import Path, PurePosixPath

from ftswift.storage.checkpoint_list import SavedCheckpoint, best_checkpoint_name
from ftswift.storage.file_names import (
    ADAPTER_CONFIG,
    CHECKPOINT_NAME,
    LAST_CHECKPOINT,
    MANIFEST_FILE,
    MODEL_SHARDS,
    RESUME_FILES,
    SETTINGS_SUFFIXES,
    TRAINER_STATE_FILE,
    WEIGHTS_NAME,
)
from ftswift.storage.manifest import Manifest
from ftswift.utils.errors import InputError
from ftswift.utils.hubs import RepoFiles, translate_hub_errors
from ftswift_hub import parse_reference


def fetch_model(reference: str) -> Path:
    """Downloads the weights, config and tokenizer, without the training state, and returns their folder."""
    files, subfolder = _open(reference)
    names = [path for path in map(PurePosixPath, files.names) if path.parent == PurePosixPath(subfolder)]
    if not {ADAPTER_CONFIG, "config.json"} & {path.name for path in names}:
        raise InputError(f"{reference} holds no model or adapter. Check the name.")
    skipped_suffix = ".bin" if any(path.suffix == ".safetensors" for path in names) else None
    needed = {
        str(path)
        for path in names
        if path.suffix in (*SETTINGS_SUFFIXES, ".py")
        or (WEIGHTS_NAME.fullmatch(path.name) and path.suffix != skipped_suffix)
    }
    needed |= {name for name in files.names if PurePosixPath(name).parent == PurePosixPath(subfolder, MODEL_SHARDS)}
    return files.fetch(needed.__contains__) / subfolder


def fetch_checkpoint(reference: str) -> Path:
    """Downloads the named checkpoint, or else the repo's newest, and returns its folder.

    The run's best comes too, if the repo has it.
    """
    files, subfolder = _open(reference)
    subfolder = subfolder or _newest(files, reference)
    if f"{subfolder}/{TRAINER_STATE_FILE}" not in files.names:
        raise InputError(f"{reference} is not a checkpoint. Leave the folder out to take the repo's newest.")
    root = files.fetch(lambda name: name.startswith(f"{subfolder}/"))
    best = best_checkpoint_name(SavedCheckpoint.from_folder(root / subfolder).try_read_state() or {})
    if best != subfolder and f"{best}/{TRAINER_STATE_FILE}" in files.names:
        files.fetch(lambda name: name.startswith(f"{best}/"))
    return root / subfolder


def _open(reference: str) -> tuple[RepoFiles, str]:
    with translate_hub_errors():
        repo, subfolder = parse_reference(reference)
    return RepoFiles(repo), subfolder


def _newest(files: RepoFiles, reference: str) -> str:
    folders = [
        name.removesuffix(f"/{TRAINER_STATE_FILE}") for name in files.names if name.endswith(f"/{TRAINER_STATE_FILE}")
    ]
    folders = [folder for folder in folders if folder == LAST_CHECKPOINT or CHECKPOINT_NAME.fullmatch(folder)]
    if not any(f"{folder}/{RESUME_FILES[0]}" in files.names for folder in folders):
        raise InputError(
            f"{reference} holds no checkpoint to resume; runs push one under --push_hub_strategy checkpoint. "
            "To start from its weights, add --resume_only_model."
        )
    manifests = {f"{folder}/{MANIFEST_FILE}" for folder in folders} & set(files.names)
    root = files.fetch(manifests.__contains__) if len(folders) > 1 and manifests else None

    def order(folder: str) -> tuple[str, float]:
        """Orders by time and not by step, since several runs may have pushed here."""
        manifest: Manifest | None = SavedCheckpoint.from_folder(root / folder).manifest if root else None
        numbered = CHECKPOINT_NAME.fullmatch(folder)
        return manifest.saved_at if manifest else "", int(numbered[1]) if numbered else float("inf")

    return max(folders, key=order)
