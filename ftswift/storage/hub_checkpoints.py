"""Checkpoints that are on a hub: `hf:owner/name`, or `hf:owner/name/checkpoint-50`."""

from pathlib import Path, PurePosixPath

from ftswift.storage.checkpoint_list import SavedCheckpoint, best_checkpoint_name
from ftswift.storage.file_names import (
    ADAPTER_CONFIG,
    CHECKPOINT_NAME,
    LAST_CHECKPOINT,
    MANIFEST_FILE,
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
    """Weights, config and tokenizer, without what only resuming needs."""
    files, inside = _open(reference)
    names = [path for path in map(PurePosixPath, files.names) if path.parent == PurePosixPath(inside)]
    if not {ADAPTER_CONFIG, "config.json"} & {path.name for path in names}:
        raise InputError(f"{reference} holds no model or adapter. Check the name.")
    spare = ".bin" if any(path.suffix == ".safetensors" for path in names) else None
    needed = {
        str(path)
        for path in names
        if path.suffix in (*SETTINGS_SUFFIXES, ".py") or (WEIGHTS_NAME.fullmatch(path.name) and path.suffix != spare)
    }
    return files.fetch(needed.__contains__) / inside


def fetch_checkpoint(reference: str) -> Path:
    """The one that is named, or else the repo's newest. The run's best comes too, if the repo has it."""
    files, inside = _open(reference)
    inside = inside or _newest(files, reference)
    if f"{inside}/{TRAINER_STATE_FILE}" not in files.names:
        raise InputError(f"{reference} is not a checkpoint. Leave the folder out to take the repo's newest.")
    root = files.fetch(lambda name: name.startswith(f"{inside}/"))
    best = best_checkpoint_name(SavedCheckpoint.from_folder(root / inside).try_read_state() or {})
    if best != inside and f"{best}/{TRAINER_STATE_FILE}" in files.names:
        files.fetch(lambda name: name.startswith(f"{best}/"))
    return root / inside


def _open(reference: str) -> tuple[RepoFiles, str]:
    with translate_hub_errors():
        repo, inside = parse_reference(reference)
    return RepoFiles(repo), inside


def _newest(files: RepoFiles, reference: str) -> str:
    places = [
        name.removesuffix(f"/{TRAINER_STATE_FILE}") for name in files.names if name.endswith(f"/{TRAINER_STATE_FILE}")
    ]
    places = [place for place in places if place == LAST_CHECKPOINT or CHECKPOINT_NAME.fullmatch(place)]
    if not any(f"{place}/{RESUME_FILES[0]}" in files.names for place in places):
        raise InputError(
            f"{reference} holds no checkpoint to resume; runs push one under --push_hub_strategy checkpoint. "
            "To start from its weights, add --resume_only_model."
        )
    manifests = {f"{place}/{MANIFEST_FILE}" for place in places} & set(files.names)
    root = files.fetch(manifests.__contains__) if len(places) > 1 and manifests else None

    def order(place: str) -> tuple[str, float]:
        """By time, since several runs may have pushed here."""
        manifest: Manifest | None = SavedCheckpoint.from_folder(root / place).manifest if root else None
        numbered = CHECKPOINT_NAME.fullmatch(place)
        return manifest.saved_at if manifest else "", int(numbered[1]) if numbered else float("inf")

    return max(places, key=order)
