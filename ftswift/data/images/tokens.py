"""Expands each image placeholder into the image's tokens."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from ftswift.data.bad_rows import BadRowError
from ftswift.data.constants import IGNORE_INDEX
from ftswift.data.conversation import Conversation, count_image_placeholders, is_video
from ftswift.data.formats.attachments import describe_placeholder_mismatch
from ftswift.data.images.references import ImageError
from ftswift.data.templates.encoder import ChatEncoder, Example
from ftswift.data.templates.token_ranges import Range
from ftswift.utils.errors import one_line

if TYPE_CHECKING:
    from ftswift.data.images.processor import VisionProcessor


class ImageTokens(NamedTuple):
    """An image's reference, with the token ids that stand for it in the input."""

    reference: str
    ids: list[int]


def tokenize_images(row: Conversation, encoder: ChatEncoder) -> list[ImageTokens]:
    """Returns the tokens of each of a row's images, or raises if the model cannot take them."""
    if (vision := encoder.vision) is None:
        if row.images:
            kind = "a video" if is_video(row.images[0]) else "an image"
            raise BadRowError(f"the row has {kind}, which this model cannot be given: {encoder.why_no_images}")
        return []
    if (placeholders := count_image_placeholders(row.messages)) != len(row.images):
        raise BadRowError(describe_placeholder_mismatch(placeholders, len(row.images)))
    try:
        return [ImageTokens(reference, vision.token_ids(reference)) for reference in row.images]
    except ImageError as error:
        raise BadRowError(str(error)) from error
    except ValueError as error:
        raise BadRowError(
            f"the model's processor refuses an image or video ({one_line(error, 120)}); replace it"
        ) from error


def check_image_token_count(text: str, images: int, vision: "VisionProcessor | None") -> None:
    """Raises unless the rendered `text` has exactly one image token for each image."""
    if vision is None:
        return
    expected, found = 0 if vision.images_first else images, text.count(vision.placeholder)
    others = [token for token in vision.media_tokens if token != vision.placeholder and token in text]
    for token in [vision.placeholder] * (found > expected) + others:
        raise BadRowError(f"the text holds {token}, which this model takes for an image; remove it")
    if found < expected:
        raise BadRowError(
            f"the chat template shows {found} of the row's {images} image(s); move them to a user's turn, or choose "
            "another --template_type"
        )


def expand_image_tokens(
    ids: list[int], labels: list[int], images: Sequence[ImageTokens], vision: "VisionProcessor | None"
) -> tuple[Example, list[Range]]:
    """Replaces each image token with the image's full run of tokens, which get no labels.

    Also returns each image's token range, including the tokens that the template puts around it.
    """
    if vision is None or not images:
        return Example(input_ids=ids, labels=labels), []
    if vision.images_first:
        ids, labels = [vision.token_id] * len(images) + ids, [IGNORE_INDEX] * len(images) + labels
    example = Example(input_ids=[], labels=[], images=[image.reference for image in images])
    spans, consumed, margin = [], 0, len(vision.brackets) // 2
    for image in images:
        position = ids.index(vision.placeholder_id, consumed)
        replaced = margin * is_video(image.reference)  # a video's ids have their own brackets
        start = len(example["input_ids"]) + position - replaced - consumed
        example["input_ids"] += ids[consumed : position - replaced] + image.ids
        example["labels"] += labels[consumed : position - replaced] + [IGNORE_INDEX] * len(image.ids)
        spans.append((max(start - margin + replaced, 0), start + len(image.ids) + margin - replaced))
        consumed = position + 1 + replaced
    example["input_ids"] += ids[consumed:]
    example["labels"] += labels[consumed:]
    return example, spans
