"""Keeps the answers of an unfinished `eval` or `infer` on disk, so that the same command continues after a kill."""

import json
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import xxhash

from ftswift.data.conversation import stored_parts
from ftswift.data.images.references import DATA_URL_PREFIX
from ftswift.evaluation.predictions import Prediction, RowLoss
from ftswift.storage.lineage import installed_versions
from ftswift.storage.lock import lock_folder

Outcome = dict[str, Any]
"""What a model adds to a row, as JSON values."""


@dataclass(frozen=True)
class Journal:
    """A file of one model's outcomes, in row order, with a line for each round of batches."""

    path: Path

    def read(self) -> list[Outcome]:
        """Returns the outcomes so far, and cuts off a line that a kill left incomplete."""
        outcomes: list[Outcome] = []
        with self.path.open("a+b") as file:
            end = file.seek(0)
            for line in file:
                try:
                    outcomes += json.loads(line[: line.index(b"\n")])
                except ValueError:
                    break  # those rows are answered again
                end += len(line)
            file.truncate(end)
        return outcomes

    def append(self, outcomes: Sequence[Outcome]) -> None:
        """Adds one round's outcomes."""
        with self.path.open("a", encoding="ascii") as file:
            file.write(json.dumps(outcomes) + "\n")


def outcome_of(prediction: Prediction) -> Outcome:
    """Returns what the model added to the row."""
    return {"response": prediction.response, "loss": prediction.loss, "details": dict(prediction.details)}


def with_outcome(prediction: Prediction, outcome: Outcome) -> Prediction:
    """Returns the row with what the model added to it."""
    loss = RowLoss(*outcome["loss"]) if outcome["loss"] else None
    return replace(prediction, response=outcome["response"], loss=loss, details=outcome["details"])


def job_key(models: Any, rows: Iterable[Prediction]) -> str:
    """Hashes all that answers depend on: the models and their settings, the rows and their images, the software."""
    hashed = xxhash.xxh3_64(json.dumps([models, installed_versions()], default=str).encode())
    for row in rows:
        conversation = row.conversation or row.question
        parts = (part for image in conversation.images for part in stored_parts(image))
        files = [Path(part) for part in parts if not part.startswith(DATA_URL_PREFIX)]
        stamps = [file.stat().st_mtime_ns for file in files if file.is_file()]
        hashed.update(json.dumps([conversation.as_row(), row.label, stamps]).encode())
    return hashed.hexdigest()


@contextmanager
def journal_folder(folder: Path, flag: str) -> Iterator[Path]:
    """Creates and locks a job's folder of journals, and deletes it if the block ends well. An error names `flag`."""
    folder.mkdir(parents=True, exist_ok=True)
    with lock_folder(folder, flag):
        yield folder
    shutil.rmtree(folder)
