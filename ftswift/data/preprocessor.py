"""Loads a model's config, tokenizer, chat template and image processor: all that encodes data, without weights."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, Self

import transformers
from transformers import AutoConfig, AutoTokenizer

from ftswift.arguments.data import LengthOptions
from ftswift.arguments.vision import ImageSettings
from ftswift.data.images.loading import NoImagesError, load_vision_processor
from ftswift.data.images.processor import BOUNDARY_TOKENS, VisionProcessor, has_processor, read_processor_template
from ftswift.data.templates.chat_template import ChatTemplate, ChatTemplateError, install_template
from ftswift.data.templates.encoder import ChatEncoder
from ftswift.models.load_errors import describe_load_error
from ftswift.models.rope import context_length
from ftswift.models.source import ModelSource
from ftswift.models.vision.parts import is_vision_language_model
from ftswift.models.vocabulary import add_tokens
from ftswift.utils.errors import InputError

logger = logging.getLogger(__name__)

MEDIA_VARIABLES = (
    *("MAX_PIXELS", "MIN_PIXELS", "IMAGE_MAX_TOKEN_NUM", "IMAGE_MIN_TOKEN_NUM", "FPS_MAX_FRAMES", "FPS_MIN_FRAMES"),
    *("VIDEO_MAX_PIXELS", "VIDEO_MIN_PIXELS", "VIDEO_MAX_TOKEN_NUM", "VIDEO_MIN_TOKEN_NUM"),
)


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
        context = context_length(self.config)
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

    def check_image_size(self, *, has_flag: bool) -> None:
        """Refuses `--max_pixels` on a model without images. For one with them, it names ms-swift's unread variables."""
        if self.vision is None:
            if has_flag:
                raise InputError(
                    f"--max_pixels has no effect: the model is given no images: {self.encoder.why_no_images}."
                )
            return
        unread = [name for name in MEDIA_VARIABLES if os.environ.get(name)]
        if unread := [name for name in unread if name != "MAX_PIXELS" or self.vision.settings.max_pixels is None]:
            logger.warning(
                "Not read: %s. --max_pixels bounds an image, and the processor sizes a video.", ", ".join(unread)
            )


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
    for_classifier: bool = False,
    images: ImageSettings | None = None,
    processor_folder: Path | None = None,
) -> Preprocessor:
    """Loads a model's preprocessor, adds `new_tokens` and installs the chosen chat template.

    `tokenizer_folder` and `processor_folder`, such as a checkpoint's, take precedence over the model's own files. A
    classifier needs no template: without one it reads plain text. One that trains on plain text keeps none, so that
    a later prompt is read as its rows were.
    """
    config = load_config(source)
    tokenizer = load_tokenizer(source, tokenizer_folder)
    known_tokens = len(tokenizer)
    images = images or ImageSettings()
    add_tokens(tokenizer, [*new_tokens, *BOUNDARY_TOKENS * images.use_im_start_end])
    reads_chats = needs_chat and tokenizer.chat_template
    if for_classifier and (template_type == "default-generation" or (template_type == "auto" and not reads_chats)):
        tokenizer.chat_template = None
        encoder = ChatEncoder(ChatTemplate(tokenizer, date, enable_thinking), False)
        return Preprocessor(config, tokenizer, "default-generation", encoder, known_tokens)
    vision, why_no_images = (
        (None, "a sequence classifier reads only text")
        if for_classifier
        else load_vision(source, config, tokenizer, images, processor_folder)
    )
    template_type = install_template(
        tokenizer,
        template_type,
        is_encoder_decoder=config.is_encoder_decoder,
        model_name=source.identity.name,
        needs_chat=needs_chat,
    )
    template = ChatTemplate(tokenizer, date, enable_thinking)
    if vision is not None:
        spacing = vision.placeholder, vision.spaced_placeholder
        template = replace(template, image_text=vision.placeholder_text, image_spacing=spacing)
    encoder = ChatEncoder(template, config.is_encoder_decoder, vision, why_no_images)
    return Preprocessor(config, tokenizer, template_type, encoder, known_tokens)


def load_vision(
    source: ModelSource, config: Any, tokenizer: Any, settings: ImageSettings, folder: Path | None = None
) -> tuple[VisionProcessor | None, str]:
    """Loads the processor from `folder` if that has one, else from the model. Without one, it also says why not."""
    name, reason = source.identity.name, "it has no vision tower; name a vision-language model"
    if is_vision_language_model(config):
        is_causal = getattr(config, "use_decoder_only_language_model", True)
        if config.is_encoder_decoder or config.get_text_config().is_encoder_decoder or not is_causal:
            raise InputError(f"{name} has an encoder-decoder behind its vision tower; name one with a causal model.")
        folder = folder if folder is not None and has_processor(folder) else source.folder
        try:
            load = partial(_load, folder=folder, source=source, what="processor")
            return load_vision_processor(config, tokenizer, settings, folder, load), ""
        except NoImagesError as error:
            reason = str(error)
        model_class = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), None)
        if getattr(model_class, "main_input_name", "input_ids") != "input_ids":
            raise InputError(f"{name} needs an image with every input, and cannot be given one: {reason}.")
    return None, reason


def load_config(source: ModelSource) -> Any:
    """Loads the model's transformers config, with the context that the flags ask for."""
    return source.with_context(_load(AutoConfig, source.folder, source, "config"))


def load_tokenizer(source: ModelSource, folder: Path | None = None) -> Any:
    """Loads the tokenizer from `folder` if that has one, as a checkpoint does, else from the model."""
    if folder is None or not (folder / "tokenizer_config.json").is_file():
        folder = source.folder
    tokenizer = _load(AutoTokenizer, folder, source, "tokenizer")
    # With its files missing, transformers builds a tokenizer of special tokens alone.
    if len(tokenizer) <= len(tokenizer.get_added_vocab()) + 1:
        raise InputError(f"{source.identity.name} has no tokenizer files; copy them beside its config.json.")
    if has_processor(folder) and is_vision_language_model(load_config(source)):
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
