"""The kinds of vision-language model that take images here, and how they differ."""

from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class Family:
    tower: str
    projector: str
    """Both are a module's own name, without its parents'."""
    sizing: Literal["fixed", "tiles", "grid"]
    """An image is resized to one size, split into tiles, or kept in its own shape with positions on three axes."""
    images_lead: bool = False
    """Its images come before all text, and it cannot run without one."""


QWEN = Family("visual", "merger", "grid")
FAMILIES = {
    "idefics3": Family("vision_model", "connector", "tiles"),
    "llava": Family("vision_tower", "multi_modal_projector", "fixed"),
    "qwen2_vl": QWEN,
    "qwen2_5_vl": QWEN,
    "blip-2": Family("vision_model", "language_projection", "fixed", images_lead=True),
}
SEEING_MODELS = f"name a model of type {', '.join(FAMILIES)}"


def family_of(config: Any) -> Family | None:
    return FAMILIES.get(config.model_type)
