"""What an `sft` run takes over from the checkpoint that it starts from. The leader reads it for all ranks."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from ftswift.arguments.commands import SftArguments
from ftswift.checkpoint.resume.resume_point import ResumePoint
from ftswift.data.dataset_splits import DatasetSplits
from ftswift.data.validation_split import read_held_out_hashes, sample_held_out_hashes
from ftswift.storage.file_names import ADAPTER_CONFIG
from ftswift.storage.lookup import Checkpoint
from ftswift.storage.run_record import RunRecord
from ftswift.storage.run_rows import find_validation_file, read_trained_row_hashes
from ftswift.utils.json_files import read_json


@dataclass(frozen=True, kw_only=True)
class Start:
    record: RunRecord | None = None
    only_model: bool = False
    parent: str | None = None
    held_out: np.ndarray | None = None
    trained: np.ndarray | None = None
    token_rows: frozenset[int] | None = None
    """The tokens whose rows its adapter trains. None if the run begins with a new adapter."""

    @property
    def continued(self) -> RunRecord | None:
        """The record of the run that this one goes on with."""
        return None if self.only_model else self.record

    @classmethod
    def at(cls, point: ResumePoint | None, args: SftArguments, rows: DatasetSplits) -> Self:
        if point is None:
            return cls()
        checkpoint = Checkpoint(point.folder, record := RunRecord.read(point.folder))
        parent, held_out = record.parent if record else None, None
        if point.only_model:
            parent = point.repo or str(point.folder.resolve())
        elif record and args.dataset_test_ratio:
            held_out = read_held_out_hashes(find_validation_file(checkpoint), rows.train)
            if held_out is None and not record.holds_out_by_hash:
                held_out = sample_held_out_hashes(rows.train, args.dataset_test_ratio, args.dataset_seed)
        adapter = read_json(point.folder / ADAPTER_CONFIG) if checkpoint.is_adapter else {}
        tables = adapter.get("trainable_token_indices") or []
        parts = tables.values() if isinstance(tables, dict) else [tables]
        return cls(
            record=record,
            only_model=point.only_model,
            parent=parent,
            held_out=held_out,
            trained=read_trained_row_hashes(checkpoint),
            token_rows=frozenset(token for part in parts for token in part),
        )
