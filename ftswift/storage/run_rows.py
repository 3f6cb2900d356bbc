"""What a run stores of its data: its validation set, and hashes of its training rows.

A folder may hold the checkpoints of several runs, so each checkpoint finds its own run's files by the run's id.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ftswift.storage.file_names import ROWS_FOLDER, VAL_DATASET_FILE
from ftswift.storage.lookup import Checkpoint, try_read_record
from ftswift.storage.run_record import RunRecord, has_validation_rows
from ftswift.utils.durable_writes import write_text_atomically
from ftswift.utils.errors import InputError


def write_run_rows(run: Path, record: RunRecord, held_out_lines: Sequence[str], trained: np.ndarray) -> None:
    """Stores the run's validation set and training row hashes, and moves an earlier run's validation set aside.

    Call it before writing `record`: the folder's record says whose validation set is there.
    """
    (run / ROWS_FOLDER).mkdir(parents=True, exist_ok=True)
    earlier, held_out = try_read_record(run), run / VAL_DATASET_FILE
    if earlier and earlier.run_id != record.run_id and has_validation_rows(earlier.flags):
        archived = _rows_file(run, earlier, "jsonl")
        if held_out.is_file() and not archived.exists():
            held_out.rename(archived)
    if held_out_lines:
        write_text_atomically(held_out, "".join(line + "\n" for line in held_out_lines))
    write_text_atomically(_rows_file(run, record, "trained"), trained.astype("<u8").tobytes().hex())


def find_validation_file(checkpoint: Checkpoint) -> Path | None:
    """Returns the validation set that the checkpoint's run saved, if it is still there."""
    run, record = checkpoint.folder.resolve().parent, checkpoint.record
    path = run / VAL_DATASET_FILE
    if record is not None:
        newest = try_read_record(run)
        # A merged model's record has no flags.
        flags = record.flags or (newest.flags if newest and newest.run_id == record.run_id else {})
        if not has_validation_rows(flags):
            return None
        if _rows_file(run, record, "jsonl").is_file() or (newest and newest.run_id != record.run_id):
            path = _rows_file(run, record, "jsonl")
    return path if path.is_file() else None


def require_validation_file(checkpoint: Checkpoint) -> Path:
    """Returns the validation set that the checkpoint's run saved, or raises."""
    if (path := find_validation_file(checkpoint)) is None:
        raise InputError(f"The run of {checkpoint.folder} saved no validation rows; name a file with --val_dataset.")
    return path


def read_trained_row_hashes(checkpoint: Checkpoint | None) -> np.ndarray:
    """Returns the hashes of the rows that this run and its parents trained on, as uint64.

    It is empty if the run's folder is not at hand.
    """
    if checkpoint and checkpoint.record:
        path = _rows_file(checkpoint.folder.resolve().parent, checkpoint.record, "trained")
        try:
            return np.frombuffer(bytes.fromhex(path.read_text("ascii") if path.is_file() else ""), "<u8")
        except ValueError as error:
            raise InputError(f"{path} is damaged; delete it to go on without knowing the training rows.") from error
    return np.empty(0, "<u8")


def _rows_file(run: Path, record: RunRecord, suffix: str) -> Path:
    return run / ROWS_FOLDER / f"{Path(record.run_id).name}.{suffix}"
