"""Loads a model or a checkpoint to answer or score with."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from typing import Any

from ftswift.arguments.data import PromptOptions
from ftswift.arguments.inference import SamplingOptions
from ftswift.arguments.model import LoadOptions, QuantizationOptions
from ftswift.arguments.vision import ImageSettings
from ftswift.data.conversation import Conversation
from ftswift.data.formats.values import quoted
from ftswift.data.preprocessor import Preprocessor, load_preprocessor
from ftswift.data.templates.serving_defaults import remove_serving_defaults
from ftswift.generation.adapters import AdapterSwitch
from ftswift.generation.generator import Generator, prompt_ids
from ftswift.models.adapter import SavedAdapter, load_adapter
from ftswift.models.loading import choose_dtype, load_model
from ftswift.models.source import ModelSource
from ftswift.storage.lookup import Checkpoint
from ftswift.storage.run_record import RunRecord
from ftswift_backends.base import Backend, default_device

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedModel:
    """A model with its adapter, and all that prompts it as its run did."""

    model: Any
    preprocessor: Preprocessor
    system: str | None
    record: RunRecord | None


def load_for_inference(
    source: ModelSource,
    checkpoint: Checkpoint | None,
    load: LoadOptions,
    quantization: QuantizationOptions,
    prompt: PromptOptions,
    *,
    max_pixels: int | None = None,
    images: Sequence[str] = (),
    questions: Sequence[Conversation] = (),
    as_saved: bool = False,
) -> LoadedModel:
    """Loads a model whose prompts are built as in training, unless `prompt` or `max_pixels` says otherwise.

    `questions` are checked, each with `images`, before the weights load. With `as_saved`, the rows are those that the
    run saved, which have their system prompts already.
    """
    record = checkpoint.record if checkpoint else RunRecord.read(source.folder)
    preprocessor = _load_preprocessor(source, checkpoint, record, prompt, max_pixels)
    for question in questions:
        prompt_ids(question, preprocessor, images)
    backend = Backend(default_device())
    adapter = SavedAdapter.from_folder(checkpoint.folder) if checkpoint and checkpoint.is_adapter else None
    model = load_model(source, replace(load, dtype=choose_dtype(load.dtype, backend)), backend.device, quantization)
    if adapter is not None:
        model = load_adapter(model, adapter)
    run_system = checkpoint.system if checkpoint else record.system if record else None
    uses_run_system = prompt.system is None and not as_saved
    system = run_system if uses_run_system else prompt.system
    system_note = _describe_system(system, record) if uses_run_system else ""
    bits_note = f" in {quantization.quantization_bit} bits" if quantization.quantization_bit else ""
    logger.info(
        "Answering from %s%s%s.", checkpoint.folder if checkpoint else source.identity.name, bits_note, system_note
    )
    return LoadedModel(model, preprocessor, system, record)


def make_generator(loaded: LoadedModel, sampling: SamplingOptions, **settings: Any) -> Generator:
    """Returns a generator whose responses keep the tokens that the run added. `settings` are its other keywords."""
    kept_tokens = loaded.record.new_tokens if loaded.record else ()
    return Generator(loaded.model, loaded.preprocessor, sampling, loaded.system, kept_tokens=kept_tokens, **settings)


def load_named_adapters(
    base: LoadedModel,
    source: ModelSource,
    checkpoints: Mapping[str, Checkpoint],
    prompt: PromptOptions,
    sampling: SamplingOptions,
    max_pixels: int | None = None,
) -> Generator:
    """Returns the base's generator, with one in its `adapters` for each checkpoint. All share the base's weights."""
    switch, loaded = AdapterSwitch(base.model), {}
    for name, checkpoint in checkpoints.items():
        switch.load(name, SavedAdapter.from_folder(checkpoint.folder))
        preprocessor = _load_preprocessor(source, checkpoint, checkpoint.record, prompt, max_pixels)
        system = checkpoint.system if prompt.system is None else prompt.system
        loaded[name] = LoadedModel(switch.model, preprocessor, system, checkpoint.record)
        system_note = _describe_system(system, checkpoint.record) if prompt.system is None else ""
        logger.info("Answering as %s from %s%s.", name, checkpoint.folder, system_note)
    settings = base.model.generation_config
    own_stops = settings.eos_token_id

    def generator(name: str | None, each: LoadedModel, adapters: Mapping[str, Generator] | None = None) -> Generator:
        settings.eos_token_id = own_stops  # each generator adds its own template's
        activate = partial(switch.activate, name)
        return make_generator(replace(each, model=switch.model), sampling, adapters=adapters, activate=activate)

    return generator(None, base, {name: generator(name, each) for name, each in loaded.items()})


def _load_preprocessor(
    source: ModelSource,
    checkpoint: Checkpoint | None,
    record: RunRecord | None,
    prompt: PromptOptions,
    max_pixels: int | None,
) -> Preprocessor:
    trained_thinking = record.enable_thinking if record else None
    preprocessor = load_preprocessor(
        source,
        record.template_type if source.head and record and prompt.template_type == "auto" else prompt.template_type,
        for_classifier=source.head is not None,
        date=record.date if record else datetime.now(),
        enable_thinking=trained_thinking if prompt.enable_thinking is None else prompt.enable_thinking,
        tokenizer_folder=checkpoint.folder if checkpoint else None,
        images=record.image_settings(max_pixels) if record else ImageSettings(max_pixels=max_pixels),
        processor_folder=checkpoint.folder if checkpoint and not record else None,
    )
    if record and preprocessor.tokenizer.chat_template and not (checkpoint and checkpoint.is_adapter):
        remove_serving_defaults(preprocessor.tokenizer, record.system, trained_thinking)
    preprocessor.check_image_size(has_flag=max_pixels is not None)
    if prompt.enable_thinking is not None:
        preprocessor.require_thinking_switch()
    return preprocessor


def _describe_system(system: str | None, record: RunRecord | None) -> str:
    if record is None or record.system_share == 1:
        return ", with the run's system prompt" * bool(system)
    which = "the run's --system" if system and system == record.flags.get("system") else "the commonest system prompt"
    description = f"{which}, {quoted(system)}" if system else "no system prompt"
    return f", with {description}, as in {record.system_share:.0%} of the run's rows (--system gives another)"
