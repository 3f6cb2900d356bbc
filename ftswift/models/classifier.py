"""Sequence classifiers and reward models: their heads, and loading a language model as one."""

from collections.abc import Iterable
from typing import Any

import transformers
from torch import nn

from ftswift.arguments.task import CLASS_SUFFIX, HEAD_NAMES
from ftswift.models.source import ModelSource
from ftswift.utils.errors import InputError


def is_classifier(model: Any) -> bool:
    """Tells whether a model that has no adapter around it is a sequence classifier."""
    return type(model).__name__.endswith(CLASS_SUFFIX)


def is_in_head(name: str) -> bool:
    """Tells whether a module or weight of a classifier, with or without an adapter, belongs to its head."""
    return name.removeprefix("base_model.model.").partition(".")[0] in HEAD_NAMES


def head_unknown_to_peft(model: Any) -> list[str]:
    """Returns the head's layers that PEFT trains only if they are named, such as DeBERTa's new pooler."""
    return ["pooler"] if is_classifier(model) and "pooler" in dict(model.named_children()) else []


def is_saved_classifier(config: Any) -> bool:
    """Tells whether a model's files are a classifier's, and so must hold its head."""
    return any(name.endswith(CLASS_SUFFIX) for name in config.architectures or ())


def score_head(model: Any) -> nn.Module | None:
    """Returns the layer with which a decoder's classifier scores every position. Any other model has none."""
    return getattr(model, "score", None) if is_classifier(model) else None


def classifier_loader(config: Any, name: str) -> Any:
    """Returns the `AutoModelFor...` class, and raises if transformers cannot make a classifier of this model."""
    loader = transformers.AutoModelForSequenceClassification
    is_known = type(config) in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    if config.is_encoder_decoder or not (is_known or loader.__name__ in getattr(config, "auto_map", {})):
        kind = "an encoder-decoder" if config.is_encoder_decoder else f"a {config.model_type} model"
        raise InputError(
            f"{name} is {kind}, which cannot be loaded as a sequence classifier. Name a decoder such as Llama or "
            "Qwen, or an encoder such as BERT."
        )
    return loader


def add_head(config: Any, source: ModelSource) -> None:
    """Writes the source's head into its config."""
    assert source.head is not None
    if config.num_labels != source.head.num_labels:
        if is_saved_classifier(config):
            raise InputError(
                f"{source.identity.name} is a classifier with {config.num_labels} label(s), and this run needs "
                f"{source.head.num_labels}. Name its base model."
            )
        config.num_labels = source.head.num_labels
    config.problem_type = source.head.problem_type


def set_pad_token(model: Any, tokenizer: Any, pad_token_id: int) -> None:
    """Tells the model its padding, by which it finds each row's last token."""
    model.config.get_text_config().pad_token_id = pad_token_id
    if tokenizer.pad_token_id is None:
        tokenizer.pad_token_id = pad_token_id


def without_head(names: Iterable[str]) -> list[str]:
    """Leaves out the names of the head's weights, which a language model's files do not have."""
    return [name for name in names if not is_in_head(name)]
