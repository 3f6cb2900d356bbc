"""The kinds of vision-language model that take images here, and how they differ."""

from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class VisionFamily:
    tower: str
    projector: str
    """Both are a module's own name, without its parents'."""
    sizing: Literal["fixed", "tiles", "grid"]
    """An image is resized to one size, split into tiles, or kept in its own shape with positions on three axes."""
    images_first: bool = False
    """Its images come before all text, and it cannot run without one."""


QWEN = VisionFamily("visual", "merger", "grid")
FAMILIES = {
    "idefics3": VisionFamily("vision_model", "connector", "tiles"),
    "llava": VisionFamily("vision_tower", "multi_modal_projector", "fixed"),
    "qwen2_vl": QWEN,
    "qwen2_5_vl": QWEN,
    "blip-2": VisionFamily("vision_model", "language_projection", "fixed", images_first=True),
}
SEEING_MODELS = f"name a model of type {', '.join(FAMILIES)}"


def get_vision_family(config: Any) -> VisionFamily | None:
    return FAMILIES.get(config.model_type)
