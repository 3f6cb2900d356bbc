"""Reads the rows that `ftswift eval` scores, without those that a model trained on, and describes them."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import numpy as np
import xxhash

from ftswift.arguments.data import DatasetOptions, ReaderOptions
from ftswift.arguments.eval_commands import EvalArguments
from ftswift.data.conversation import Conversation
from ftswift.data.conversation_reader import ConversationReader
from ftswift.data.dataset_splits import read_validation_sets, report_skipped_rows
from ftswift.data.file_hashes import hash_dataset
from ftswift.data.rows import Rows, hash_row
from ftswift.data.validation_split import remove_trained_rows
from ftswift.evaluation.candidate import Candidate
from ftswift.evaluation.predictions import Prediction
from ftswift.evaluation.trajectories import read_trajectories
from ftswift.storage.lineage import DataFile
from ftswift.storage.run_rows import read_trained_row_hashes, require_validation_file
from ftswift.utils.errors import InputError


@dataclass(frozen=True, kw_only=True)
class EvalData:
    """The rows by file and the episodes' steps. Only `--system` is filled in, since each model may have its own."""

    files: dict[str, Rows]
    steps: list[list[Conversation]]
    sources: list[DataFile]
    skipped: int
    trained_on: int

    @classmethod
    def read(cls, args: EvalArguments, models: Sequence[Candidate]) -> Self:
        """Reads the files that the flags name, or else the first model's own validation rows."""
        specs = args.val_dataset
        if models[0].checkpoint and models[0].as_saved:
            specs = [str(require_validation_file(models[0].checkpoint))]
        reader = ConversationReader(args.group(ReaderOptions), args.system, keep_unused=True, task=models[0].task)
        files = read_validation_sets(specs, reader, seed=DatasetOptions().dataset_seed)
        files = kept = {name: _good_answers(it) for name, it in files.items()} if reader.task.rows == "rated" else files
        rows = Rows.concat(files.values())
        if files:
            reader.check_columns_found(rows.renamed)
            report_skipped_rows(rows.skipped)
        if files and not args.allow_val_overlap:
            # A run has left its training rows out of the set that it saved, or was told not to.
            checked = models[models[0].as_saved :]
            kept = remove_trained_rows(files, np.fromiter(_trained_hashes(checked, rows), "<u8"))
        return cls(
            files=kept,
            steps=read_trajectories(args.eval_trajectories, reader),
            sources=[hash_dataset(spec, for_training=False) for spec in (*specs, *args.eval_trajectories)],
            skipped=len(rows.skipped),
            trained_on=len(rows) - sum(map(len, kept.values())),
        )

    def describe(self, scored: Sequence[Prediction]) -> dict[str, Any]:
        """Returns what a result says of its data. Results with the same `rows_digest` can be compared row by row."""
        usable, hashed = sum(map(len, self.files.values())) + sum(map(len, self.steps)), xxhash.xxh3_128()
        for row in scored:
            messages = row.question.messages[row.question.system is not None :]
            hashed.update(json.dumps([messages or row.question.text, row.question.images, row.label]).encode())
            if rejected := row.question.rejected:
                hashed.update(json.dumps(rejected.messages[rejected.system is not None :]).encode())
        return {
            "data": list(map(asdict, self.sources)),
            "rows": {
                "read": usable + self.trained_on + self.skipped,
                "trained_on": self.trained_on,
                "skipped": self.skipped + usable - len(scored),
                "scored": len(scored),
            },
            "rows_digest": hashed.hexdigest(),
        }


def _good_answers(rows: Rows) -> Rows:
    """Among KTO's rows, an answer that is marked bad is no reference."""
    if not (good := rows.where(np.array([row.extras.get("label", True) for row in rows]))):
        raise InputError("The run's validation rows are all marked bad; name others with --val_dataset.")
    return good


def _trained_hashes(models: Sequence[Candidate], rows: Rows) -> Iterator[int]:
    """Yields the hashes of the rows that a model trained on, with its system prompt or without any."""
    for model in models:
        if trained := set(read_trained_row_hashes(model.checkpoint).tolist()):
            system = model.system
            for row, row_hash in zip(rows, rows.metadata("hash").tolist(), strict=True):
                asked = row.with_default_system(system)
                bare = replace(asked, messages=asked.messages[bool(system) and asked.system == system :])
                if hash_row(asked) in trained or hash_row(bare) in trained:
                    yield row_hash
