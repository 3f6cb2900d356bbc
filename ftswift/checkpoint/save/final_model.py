"""The `final-model` folder, in which a run with sharded checkpoints leaves its result as plain safetensors."""

import logging
from dataclasses import replace
from pathlib import Path

from ftswift.checkpoint.save.store import CheckpointStore, write_manifest
from ftswift.models.consolidation import consolidate
from ftswift.storage.file_names import FINAL_MODEL
from ftswift.storage.lookup import find_final_model, is_sharded
from ftswift.storage.manifest import Manifest
from ftswift.utils.errors import FtswiftError, one_line

logger = logging.getLogger(__name__)


def write_final_model(store: CheckpointStore, checkpoint: Path) -> Path | None:
    """Consolidates the run's result if it is sharded, and returns the folder. An earlier result's is removed."""
    target = store.run_dir / FINAL_MODEL
    is_ours = Manifest.read_if_intact(target) is not None
    if not is_sharded(checkpoint):
        if is_ours:
            store.remove(target)
        return None
    if find_final_model(checkpoint) == target.absolute():
        return target
    logger.info("Writing %s as plain safetensors, in %s.", checkpoint.name, target)
    try:
        with store.staging() as staging:
            consolidate(checkpoint, staging / FINAL_MODEL)
            # It keeps the checkpoint's step and time, which is how it is known to be that one's.
            write_manifest(staging / FINAL_MODEL, replace(Manifest.read(checkpoint), resumable=False))
            if target.exists() and not is_ours:
                store.set_aside(FINAL_MODEL)
            store.move_in(staging / FINAL_MODEL)
    except OSError as error:
        raise FtswiftError(
            f"{target} could not be written: {one_line(error)}. The checkpoints are safe. Fix that, then resume "
            "with auto, or run ftswift export --to_hf."
        ) from error
    return target
