"""Reading what the report shows from a run's folder."""

import json
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, Self

from ftswift.storage.checkpoint_list import list_checkpoint_folders
from ftswift.storage.checkpoint_summary import CheckpointSummary, summarize_checkpoints
from ftswift.storage.file_names import COMPLETIONS_FILE, LOG_FILE, PREDICTIONS_FILE, RECORD_FILE, RESULTS_FOLDER
from ftswift.storage.lookup import try_read_record
from ftswift.storage.run_record import LINEAGE_KEY, RunRecord
from ftswift.utils.errors import InputError
from ftswift.utils.json_files import read_json
from ftswift.utils.secrets import without_secrets

SAMPLES = 10
COMPLETIONS = 16


@dataclass(frozen=True)
class RunData:
    """One run's log, settings, checkpoints and latest sample predictions, and its record if it has one."""

    name: str
    folder: Path
    record: RunRecord | None
    log: list[dict[str, Any]]
    settings: dict[str, Any]
    checkpoints: list[CheckpointSummary]
    samples_from: str | None
    samples: list[dict[str, Any]]
    completions: list[dict[str, Any]]
    """The first and the last that `--log_completions` wrote."""

    @classmethod
    def from_folder(cls, location: str) -> Self:
        """Reads a run's folder, which may still be training."""
        folder = Path(location).expanduser()
        if not (folder / LOG_FILE).is_file():
            raise InputError(f"{location} has no {LOG_FILE}. Name a run's --output_dir.")
        saved = [each.folder for each in list_checkpoint_folders(folder)]
        record = next(
            (place / RECORD_FILE for place in (folder, *saved[::-1]) if (place / RECORD_FILE).is_file()), None
        )
        settings = read_json(record, "delete it to report without it") if record else {}
        settings = {name: value for name, value in settings.items() if name not in ("ftswift", LINEAGE_KEY)}
        newest = max((folder / RESULTS_FOLDER).glob(f"chkpt_*/{PREDICTIONS_FILE}"), key=_step_and_time, default=None)
        return cls(
            location,
            folder,
            try_read_record(record.parent) if record else None,
            [entry for entry in read_jsonl(folder / LOG_FILE) if _is_number(entry.get("global_step"))],
            without_secrets(settings),
            summarize_checkpoints(str(folder), verify=False) if saved else [],
            newest.parent.name if newest else None,
            read_jsonl(newest, SAMPLES) if newest else [],
            _first_and_last(folder / COMPLETIONS_FILE),
        )

    def curve(self, name: str) -> list[tuple[float, float]]:
        """Returns the (step, value) points of one logged metric."""
        return [(entry["global_step"], entry[name]) for entry in self.log if _is_number(entry.get(name))]


def read_jsonl(file: Path, limit: int | None = None) -> list[dict[str, Any]]:
    """Reads a file's rows, without a last one that is still being written."""
    return list(islice(_iter_jsonl(file), limit))


def _iter_jsonl(file: Path) -> Iterator[dict[str, Any]]:
    with file.open("rb") as lines:
        for number, line in enumerate(lines, start=1):
            try:
                entry = json.loads(line) if line.strip() else {}
            except ValueError as error:
                if not line.endswith(b"\n"):  # the run is writing it, or was killed as it did
                    break
                raise InputError(f"{file}, line {number} is not JSON. Fix or remove that line.") from error
            if isinstance(entry, dict) and entry:
                yield entry


def _first_and_last(file: Path) -> list[dict[str, Any]]:
    rows = _iter_jsonl(file) if file.is_file() else iter(())
    return [*islice(rows, COMPLETIONS), *deque(rows, COMPLETIONS)]


def _step_and_time(predictions: Path) -> tuple[int, float]:
    step = predictions.parent.name.removeprefix("chkpt_").partition("-")[0]
    return int(step) if step.isdecimal() else -1, predictions.stat().st_mtime


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
