"""Finds out from its files whether a model is a sequence classifier. Imports no torch."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ftswift.arguments.task import SINGLE_LABEL, ClassifierHead, Task
from ftswift.models.source import ModelSource
from ftswift.storage.lookup import Checkpoint
from ftswift.utils.json_files import read_json

CLASS_SUFFIX = "ForSequenceClassification"


def with_saved_head(source: ModelSource, checkpoint: Checkpoint | None) -> ModelSource:
    """Returns the source with the head that an adapter's run trained, or that the model's own config names."""
    if checkpoint and checkpoint.is_adapter and checkpoint.record:
        return replace(source, head=Task.of(checkpoint.record.flags).head)
    head = head_in_config(read_json(source.folder / "config.json"))
    return replace(source, head=head) if head else source


def head_in_config(config: Mapping[str, Any]) -> ClassifierHead | None:
    """Returns the head that the content of a `config.json` describes, if it is a classifier's."""
    if not any(name.endswith(CLASS_SUFFIX) for name in config.get("architectures") or ()):
        return None
    num_labels = len(config.get("id2label") or ()) or config.get("num_labels", 2)
    problem_type = config.get("problem_type") or (SINGLE_LABEL if num_labels > 1 else None)
    return ClassifierHead(num_labels=num_labels, problem_type=problem_type)
