"""Lists the supported families of vision-language model, and how they differ."""

from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class VisionFamily:
    """A family says where a model's vision modules are, and how its images become tokens."""

    tower: str
    projector: str
    """`tower` and `projector` are each a module's own name, without its parents'."""
    sizing: Literal["fixed", "tiles", "grid"]
    """Whether an image is resized to one size, split into tiles, or kept in its shape with positions on three axes."""
    images_first: bool = False
    """Whether images come before all text, and the model cannot run without one."""


QWEN = VisionFamily("visual", "merger", "grid")
FAMILIES = {
    "idefics3": VisionFamily("vision_model", "connector", "tiles"),
    "llava": VisionFamily("vision_tower", "multi_modal_projector", "fixed"),
    "qwen2_vl": QWEN,
    "qwen2_5_vl": QWEN,
    "blip-2": VisionFamily("vision_model", "language_projection", "fixed", images_first=True),
}
VISION_MODEL_ADVICE = f"name a model of type {', '.join(FAMILIES)}"


def get_vision_family(config: Any) -> VisionFamily | None:
    """Returns the family of a model's config, or None if the model is not given images."""
    return FAMILIES.get(config.model_type)
