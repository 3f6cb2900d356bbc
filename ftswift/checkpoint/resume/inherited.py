"""What a run takes over from the checkpoint that it starts from. The main process reads it for all ranks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ftswift.checkpoint.resume.resume_point import ResumePoint
from ftswift.data.dataset_splits import DatasetSplits
from ftswift.data.validation_split import read_held_out_hashes, sample_held_out_hashes
from ftswift.storage.file_names import ADAPTER_CONFIG
from ftswift.storage.foreign_adapters import read_trainable_config
from ftswift.storage.lineage import Ancestor
from ftswift.storage.lookup import Checkpoint
from ftswift.storage.run_record import RunRecord
from ftswift.storage.run_rows import find_validation_file, read_trained_row_hashes
from ftswift.utils.json_files import read_json


@dataclass(frozen=True, kw_only=True)
class InheritedState:
    """The record, validation split and adapter layout of the run that is resumed or warm-started from."""

    record: RunRecord | None = None
    only_model: bool = False
    parent: str | None = None
    """The checkpoint whose weights a warm start took."""
    ancestors: Sequence[Ancestor] = ()
    held_out_hashes: np.ndarray | None = None
    trained_hashes: np.ndarray | None = None
    trainable_token_ids: frozenset[int] | None = None
    """The tokens whose embedding rows its adapter trains. None if the run begins with a new adapter."""
    adapter_config: dict[str, Any] | None = None

    @property
    def resumed_record(self) -> RunRecord | None:
        """The record of the run that this one continues. A warm start continues none."""
        return None if self.only_model else self.record

    @classmethod
    def read(cls, point: ResumePoint | None, rows: DatasetSplits, test_ratio: float, dataset_seed: int) -> Self:
        """Reads it from the checkpoint at `point`. A new run inherits nothing."""
        if point is None:
            return cls()
        checkpoint = Checkpoint(point.folder, record := RunRecord.read(point.folder))
        parent, held_out = record.parent if record else None, None
        ancestors = record.lineage.ancestors if record else ()
        if point.only_model:
            parent = point.repo or str(point.folder.resolve())
            ancestors = checkpoint.ancestry(parent)
        elif record and test_ratio:
            held_out = read_held_out_hashes(find_validation_file(checkpoint), rows.train)
            if held_out is None and not record.holds_out_by_hash:
                held_out = sample_held_out_hashes(rows.train, test_ratio, dataset_seed)
        adapter: dict[str, Any] = {}
        if checkpoint.is_adapter:  # a run's own is plain LoRA, whatever settings a newer PEFT has added to its config
            is_own = record and record.flags
            adapter = read_json(point.folder / ADAPTER_CONFIG) if is_own else read_trainable_config(point.folder)
        tables = adapter.get("trainable_token_indices") or []
        parts = tables.values() if isinstance(tables, dict) else [tables]
        return cls(
            record=record,
            only_model=point.only_model,
            parent=parent,
            ancestors=ancestors,
            held_out_hashes=held_out,
            trained_hashes=read_trained_row_hashes(checkpoint),
            trainable_token_ids=frozenset(token for part in parts for token in part),
            adapter_config=adapter or None,
        )
