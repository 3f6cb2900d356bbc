"""Finds out from its files whether a model is a sequence classifier."""

import re
from dataclasses import replace
from pathlib import Path

from ftswift.arguments.task import PROBLEM_TYPES, ClassifierHead, Task
from ftswift.models.source import ModelSource
from ftswift.storage.file_names import ADAPTER_CONFIG
from ftswift.storage.foreign_adapters import read_adapter_settings
from ftswift.storage.lookup import Checkpoint
from ftswift.utils.json_files import read_json

OUTPUT_WEIGHT = re.compile(r"base_model\.model\.(score|classifier)(\.out_proj)?\.weight")


def with_saved_head(source: ModelSource, checkpoint: Checkpoint | None) -> ModelSource:
    """Returns the source with the head that an adapter was trained with, or that the model's own config names."""
    if checkpoint and checkpoint.is_adapter and checkpoint.record:
        return replace(source, head=Task.of(checkpoint.record.flags).head)
    head = ClassifierHead.from_config(read_json(source.folder / "config.json"))
    if not head and checkpoint and checkpoint.is_adapter:
        head = _head_in_adapter(checkpoint.folder)
    return replace(source, head=head) if head else source


def _head_in_adapter(folder: Path) -> ClassifierHead | None:
    """Another tool's adapter tells its number of labels only by the shape of its head."""
    if read_json(folder / ADAPTER_CONFIG).get("task_type") != "SEQ_CLS":
        return None
    from ftswift.models.adapter import SavedAdapter  # which imports torch

    adapter = SavedAdapter.from_folder(folder)
    weight = next((tensor for name, tensor in adapter.tensors.items() if OUTPUT_WEIGHT.fullmatch(name)), None)
    if weight is None:
        raise adapter.mismatch_error("it is a classifier's, and holds no head")
    problem_type = read_adapter_settings(folder).get("problem_type")
    return ClassifierHead.as_saved(weight.shape[0], problem_type if problem_type in PROBLEM_TYPES else None)
