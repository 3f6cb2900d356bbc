"""The `final-model` folder, in which a run with sharded checkpoints leaves its result as plain safetensors."""

import logging
from dataclasses import replace
from pathlib import Path

from ftswift.checkpoint.save.store import CheckpointStore, write_manifest
from ftswift.models.consolidation import consolidate
from ftswift.storage.file_names import FINAL_MODEL
from ftswift.storage.lookup import find_final_model, is_sharded, try_read_record
from ftswift.storage.manifest import Manifest
from ftswift.utils.errors import FtswiftError, one_line

logger = logging.getLogger(__name__)


def write_final_model(store: CheckpointStore, checkpoint: Path) -> Path | None:
    """Consolidates the run's result if it is sharded, and returns the folder. Another run's is never deleted."""
    target = store.run_dir / FINAL_MODEL
    if not is_sharded(checkpoint):
        if earlier := Manifest.read_if_intact(target):
            logger.warning(
                "%s is an earlier result, of step %d. The result is now %s.", target, earlier.step, checkpoint
            )
        return None
    if find_final_model(checkpoint) == target.absolute():
        return target
    logger.info("Writing %s as plain safetensors, in %s.", checkpoint.name, target)
    try:
        with store.staging() as staging:
            consolidate(checkpoint, staging / FINAL_MODEL)
            # It keeps the checkpoint's step and time, which is how it is known to be that one's.
            write_manifest(staging / FINAL_MODEL, replace(Manifest.read(checkpoint), resumable=False))
            if target.exists() and not _is_from_same_run(target, checkpoint):
                store.set_aside(FINAL_MODEL)
            store.move_in(staging / FINAL_MODEL)
    except OSError as error:
        raise FtswiftError(
            f"{target} could not be written: {one_line(error)}. The checkpoints are safe. Fix that, then resume "
            "with auto, or run ftswift export --to_hf."
        ) from error
    return target


def _is_from_same_run(final_model: Path, checkpoint: Path) -> bool:
    """A user's own Trainer records no run, so there it is never known."""
    earlier, now = try_read_record(final_model), try_read_record(checkpoint)
    return bool(earlier and now and earlier.run_id == now.run_id and Manifest.read_if_intact(final_model))
