"""Loads a model's config, tokenizer, chat template and image processor: all that encodes data, without weights."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any, Self

import transformers
from transformers import AutoConfig, AutoTokenizer

from ftswift.arguments.data import LengthOptions
from ftswift.arguments.vision import ImageSettings
from ftswift.data.images.processor import BOUNDARY_TOKENS, VisionProcessor, has_processor, read_processor_template
from ftswift.data.templates.chat_template import ChatTemplate, ChatTemplateError, install_template
from ftswift.data.templates.encoder import ChatEncoder
from ftswift.models.load_errors import describe_load_error
from ftswift.models.source import ModelSource
from ftswift.models.vision.families import get_vision_family
from ftswift.models.vocabulary import add_tokens
from ftswift.utils.errors import InputError


@dataclass(frozen=True)
class Preprocessor:
    """A preprocessor holds everything of a model that turns conversations into its inputs."""

    config: Any
    tokenizer: Any
    template_type: str
    encoder: ChatEncoder
    known_tokens: int
    """The tokenizer's size before any tokens were added."""

    @property
    def vision(self) -> VisionProcessor | None:
        """The image processor, or None for a text-only model."""
        return self.encoder.vision

    @property
    def pad_token_id(self) -> int:
        """The token to pad with. Padding is masked by position, so any token will do."""
        candidates = (self.tokenizer.pad_token_id, self.tokenizer.eos_token_id)
        return next((token for token in candidates if token is not None), 0)

    @property
    def position_limit(self) -> int | None:
        """The size of the model's position embedding table, or None for rotary positions, which have no hard limit."""
        config = self.config.get_text_config()
        return None if getattr(config, "rope_parameters", None) else getattr(config, "max_position_embeddings", None)

    def resolve_lengths(self, lengths: LengthOptions) -> LengthOptions:
        """Applies the model's context length to the length options.

        A model without one (T5, Mamba) takes any length.
        """
        context = getattr(self.config.get_text_config(), "max_position_embeddings", None)
        if lengths.truncation_strategy and not (lengths.max_length or context):
            raise InputError("This model names no context length, so --truncation_strategy needs --max_length.")
        return lengths.for_model(context=context, position_limit=self.position_limit)

    @property
    def control_tokens(self) -> list[str]:
        """The tokenizer's special tokens."""
        return [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]

    def with_thinking_for_data(self, *, data_has_reasoning: bool) -> Self:
        """Returns a copy whose template has thinking switched on or off to match the data."""
        with _template_errors_as_input_errors():
            template = self.encoder.template.with_thinking_for_data(data_has_reasoning)
        return replace(self, encoder=replace(self.encoder, template=template))

    def require_thinking_switch(self) -> None:
        """Raises unless `enable_thinking` changes what the chat template renders."""
        with _template_errors_as_input_errors():
            if not self.encoder.template.has_thinking_switch():
                raise InputError("--enable_thinking has no effect on this model's chat template; leave it out.")


@contextmanager
def _template_errors_as_input_errors() -> Iterator[None]:
    try:
        yield
    except ChatTemplateError as error:
        raise InputError(f"For a plain question and answer, {error}. Choose a --template_type.") from error


def load_preprocessor(
    source: ModelSource,
    template_type: str,
    *,
    date: datetime,
    enable_thinking: bool | None = None,
    tokenizer_folder: Path | None = None,
    new_tokens: Sequence[str] = (),
    needs_chat: bool = True,
    images: ImageSettings | None = None,
    processor_folder: Path | None = None,
) -> Preprocessor:
    """Loads a model's preprocessor, adds `new_tokens` and installs the chosen chat template.

    `tokenizer_folder` and `processor_folder`, such as a checkpoint's, take precedence over the model's own files.
    """
    config = load_config(source)
    tokenizer = load_tokenizer(source, tokenizer_folder)
    known_tokens = len(tokenizer)
    images = images or ImageSettings()
    add_tokens(tokenizer, [*new_tokens, *BOUNDARY_TOKENS * images.use_im_start_end])
    vision = load_vision_processor(source, config, tokenizer, images, processor_folder)
    template_type = install_template(
        tokenizer,
        template_type,
        is_encoder_decoder=config.is_encoder_decoder,
        model_name=source.identity.name,
        needs_chat=needs_chat,
    )
    template = ChatTemplate(tokenizer, date, enable_thinking, vision.placeholder_text if vision else None)
    encoder = ChatEncoder(template, config.is_encoder_decoder, vision)
    return Preprocessor(config, tokenizer, template_type, encoder, known_tokens)


def load_vision_processor(
    source: ModelSource, config: Any, tokenizer: Any, settings: ImageSettings, folder: Path | None = None
) -> VisionProcessor | None:
    """Loads the image processor from `folder` if that has one, else from the model. A text model has None."""
    name, family = source.identity.name, get_vision_family(config)
    if family is None:
        if settings.max_pixels is not None:
            raise InputError(f"--max_pixels has no effect on {name}, which is given no images; leave it out.")
        return None
    if config.get_text_config().is_encoder_decoder or not getattr(config, "use_decoder_only_language_model", True):
        raise InputError(f"{name} has an encoder-decoder behind its vision tower; name one with a causal model.")
    if config.image_token_id is None or tokenizer.convert_ids_to_tokens(config.image_token_id) is None:
        raise InputError(f"The config and tokenizer of {name} have no image token. Use a newer revision of it.")
    folder = folder if folder is not None and has_processor(folder) else source.folder
    if not has_processor(folder):
        raise InputError(f"{name} has no processor files; copy them beside its config.json.")
    needs_full_processor = family.sizing != "grid" and not family.images_first
    loader = transformers.AutoProcessor if needs_full_processor else transformers.AutoImageProcessor
    loaded = _load(loader, folder, source, "processor")
    return VisionProcessor(
        family=family,
        config=config,
        tokenizer=tokenizer,
        image_processor=loaded.image_processor if needs_full_processor else loaded,
        processor=loaded if needs_full_processor else None,
        folder=folder,
        settings=settings,
    )


def load_config(source: ModelSource) -> Any:
    """Loads the model's transformers config."""
    return _load(AutoConfig, source.folder, source, "config")


def load_tokenizer(source: ModelSource, folder: Path | None = None) -> Any:
    """Loads the tokenizer from `folder` if that has one, as a checkpoint does, else from the model."""
    if folder is None or not (folder / "tokenizer_config.json").is_file():
        folder = source.folder
    tokenizer = _load(AutoTokenizer, folder, source, "tokenizer")
    # With its files missing, transformers builds a tokenizer of special tokens alone.
    if len(tokenizer) <= len(tokenizer.get_added_vocab()) + 1:
        raise InputError(f"{source.identity.name} has no tokenizer files; copy them beside its config.json.")
    if has_processor(folder) and get_vision_family(load_config(source)):
        tokenizer.chat_template = read_processor_template(folder) or tokenizer.chat_template
    return tokenizer


def _load(loader: Any, folder: Path, source: ModelSource, what: str) -> Any:
    try:
        # transformers takes a relative path that has gone for a hub id.
        return loader.from_pretrained(folder.absolute(), trust_remote_code=source.trust_remote_code)
    except Exception as error:  # damaged files raise all kinds, and tokenizers a plain Exception
        name = source.identity.name
        if "trust_remote_code" in str(error):
            raise InputError(f"{name} comes with its own code. Read it, then add --trust_remote_code.") from error
        raise InputError(
            f"The {what} of {name} cannot be loaded: {describe_load_error(error)}. Check --model."
        ) from error
