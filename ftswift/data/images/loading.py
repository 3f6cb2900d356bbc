"""Loads a model's `VisionProcessor`, and checks that it gives what the model's own processor does."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import PIL.Image
import torch
import transformers

from ftswift.arguments.vision import ImageSettings
from ftswift.data.images.inputs import concat_inputs, with_lengths
from ftswift.data.images.processor import VisionProcessor, has_processor, takes_images_first
from ftswift.data.images.sizing import ImageSizing
from ftswift.data.images.video_processor import VideoProcessor
from ftswift.data.images.videos import VIDEO_ADVICE
from ftswift.utils.errors import InputError

logger = logging.getLogger(__name__)


class NoImagesError(InputError):
    """A vision-language model cannot be given images here, though it can be given text. The message is a clause."""


def load_vision_processor(
    config: Any, tokenizer: Any, settings: ImageSettings, folder: Path, load: Callable[[Any], Any]
) -> VisionProcessor:
    """Loads the processor in `folder`, by `load` with an auto class, or raises `NoImagesError`."""
    if not has_processor(folder):
        raise NoImagesError("it has no processor files; copy them beside its config.json")
    token_id = getattr(config, "image_token_id", None)
    if token_id is None or tokenizer.convert_ids_to_tokens(token_id) is None:
        raise NoImagesError("its config and tokenizer have no image token; use a newer revision of it")
    # Qwen's processor needs torchvision for its videos, and adds nothing to an image's tokens.
    counts_tokens_itself = takes_images_first(config) or hasattr(config, "vision_start_token_id")
    image_processor = _load_part(load, transformers.AutoImageProcessor) if counts_tokens_itself else None
    sizing = ImageSizing(image_processor, config, settings.max_pixels) if image_processor else None
    needs_processor = not (sizing and (sizing.is_grid or takes_images_first(config)))
    processor: Any = _load_part(load, transformers.AutoProcessor) if needs_processor else None
    if not (sizing or hasattr(processor, "image_processor")):
        raise NoImagesError("its processor files describe no image processor")
    videos = VideoProcessor(
        load_processor=partial(load, transformers.AutoProcessor), tokenizer=tokenizer, max_pixels=settings.max_pixels
    )
    vision = VisionProcessor(
        config=config,
        tokenizer=tokenizer,
        sizing=sizing or ImageSizing(processor.image_processor, config, settings.max_pixels),
        processor=processor,
        videos=videos,
        folder=folder,
        settings=settings,
    )
    if processor is not None and not _matches_processor(vision):
        raise NoImagesError("its processor does not treat each image by itself, which ftswift needs")
    return vision


def _load_part(load: Callable[[Any], Any], auto_class: Any) -> Any:
    try:
        return load(auto_class)
    except InputError as error:
        if "torchvision" in str(error.__cause__).lower():
            raise NoImagesError(f"its processor needs torchvision; {VIDEO_ADVICE}") from error
        raise NoImagesError(str(error)[0].lower() + str(error)[1:].rstrip(".")) from error


def _matches_processor(vision: VisionProcessor) -> bool:
    """Compares a text with two images, put together from single ones, with the processor's result for the whole."""
    images = [PIL.Image.radial_gradient("L").resize(size).convert("RGB") for size in ((64, 96), (128, 64))]
    text = "Is {0}\n{0} so?"
    try:
        expected = vision.call_processor(text.format(vision.placeholder), images, cheapest=True)
        items = [vision.encode_image(image, cheapest=True) for image in images]
        expansions = (vision.without_margins(item.ids) for item in items)
        ids: list[int] = []
        for token in vision.tokenizer.encode(text.format(vision.spaced_placeholder), add_special_tokens=False):
            ids += next(expansions) if token == vision.placeholder_id else [token]
        tensors = concat_inputs([with_lengths(item.tensors, 0) for item in items])
        actual = vision.merge_inputs({"input_ids": torch.tensor([ids])}, tensors)
        return all(
            torch.equal(actual[name].flatten().float(), value.flatten().float()) if name in actual else not value.any()
            for name, value in expected.items()
            if name != "attention_mask"
        )
    except Exception:  # an unknown processor can fail in any way
        logger.debug("The processor could not be compared.", exc_info=True)
        return False
