"""Putting each image's tokens where its mark stands."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from ftswift.data.bad_rows import BadRowError
from ftswift.data.conversation import Conversation, count_marks
from ftswift.data.formats.attachments import marks_disagree
from ftswift.data.images.references import ImageError, upright_size
from ftswift.data.templates.encoder import IGNORE_INDEX, Example
from ftswift.data.templates.token_ranges import Range
from ftswift.models.vision.families import SEEING_MODELS
from ftswift.utils.errors import one_line

if TYPE_CHECKING:
    from ftswift.data.images.processor import VisionProcessor


class Shown(NamedTuple):
    reference: str
    ids: list[int]


def shown_in(row: Conversation, vision: "VisionProcessor | None") -> list[Shown]:
    if vision is None:
        if row.images:
            raise BadRowError(f"the row has an image, which this model cannot be given; {SEEING_MODELS}")
        return []
    if (marks := count_marks(row.messages)) != len(row.images):
        raise BadRowError(marks_disagree(marks, len(row.images)))
    try:
        return [Shown(reference, vision.image_token_ids(upright_size(reference))) for reference in row.images]
    except ImageError as error:
        raise BadRowError(str(error)) from error
    except ValueError as error:
        raise BadRowError(f"the model's processor refuses an image ({one_line(error, 120)}); replace it") from error


def require_places(text: str, images: int, vision: "VisionProcessor | None") -> None:
    """`text` is what the chat template made of the row."""
    if vision is None:
        return
    wanted = 0 if vision.family.images_first else images
    if (places := text.count(vision.token)) > wanted:
        raise BadRowError(f"the text holds {vision.token}, which this model takes for an image; remove it")
    if places < wanted:
        raise BadRowError(
            f"the chat template shows {places} of the row's {images} image(s); move them to a user's turn, or choose "
            "another --template_type"
        )


def expanded(
    ids: list[int], labels: list[int], images: Sequence[Shown], vision: "VisionProcessor | None"
) -> tuple[Example, list[Range]]:
    """Also where each image lies, with the tokens that the template puts around it. No image has labels."""
    if vision is None or not images:
        return Example(input_ids=ids, labels=labels), []
    if vision.family.images_first:
        ids, labels = [vision.token_id] * len(images) + ids, [IGNORE_INDEX] * len(images) + labels
    whole = Example(input_ids=[], labels=[], images=[image.reference for image in images])
    spans, done, margin = [], 0, len(vision.brackets) // 2
    for image in images:
        place = ids.index(vision.token_id, done)
        start = len(whole["input_ids"]) + place - done
        whole["input_ids"] += ids[done:place] + image.ids
        whole["labels"] += labels[done:place] + [IGNORE_INDEX] * len(image.ids)
        spans.append((max(start - margin, 0), start + len(image.ids) + margin))
        done = place + 1
    whole["input_ids"] += ids[done:]
    whole["labels"] += labels[done:]
    return whole, spans
