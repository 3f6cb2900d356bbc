"""Applying `--max_pixels` to an image processor."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import PIL.Image

from ftswift.utils.errors import InputError

IMAGE_GRID_KEY = "image_grid_thw"


@dataclass(frozen=True)
class ImageSizing:
    """How a processor sizes images. Those that would enlarge a shrunk image again get other settings instead."""

    image_processor: Any
    config: Any
    max_pixels: int | None

    def __post_init__(self) -> None:
        if self.max_pixels is not None and self.max_pixels < (needed := self._token_edge**2):
            raise InputError(f"--max_pixels is {self.max_pixels}; this model needs {needed} for a single token.")

    @property
    def is_grid(self) -> bool:
        """Whether an image keeps its shape, with positions on three axes, as in Qwen's models."""
        return IMAGE_GRID_KEY in self.image_processor.model_input_names

    @property
    def is_tiled(self) -> bool:
        """Whether an image is split into tiles of `max_image_size`, as in Idefics3."""
        return hasattr(self.image_processor, "max_image_size") and hasattr(self.config, "scale_factor")

    @cached_property
    def overrides(self) -> dict[str, Any]:
        """The image processor's settings that `max_pixels` changes."""
        size = self.image_processor.size
        if self.max_pixels is None or not (self.is_grid or self.is_tiled):
            return {}
        if self.is_grid:
            return {"size": {edge: min(size[edge], self.max_pixels) for edge in ("shortest_edge", "longest_edge")}}
        edge = min(math.isqrt(self.max_pixels), size["longest_edge"])
        if edge >= 2 * (tile := self.image_processor.max_image_size["longest_edge"]):
            return {"size": {"longest_edge": edge // tile * tile}}
        tile_size = {"longest_edge": min(edge // self._token_edge * self._token_edge, tile)}
        return {"size": tile_size, "max_image_size": tile_size, "do_image_splitting": False}

    @property
    def processor_overrides(self) -> dict[str, int]:
        """The full processor's settings that follow from those."""
        tile = self.overrides.get("max_image_size")
        return {"image_seq_len": (tile["longest_edge"] // self._token_edge) ** 2} if tile else {}

    def shrink(self, image: PIL.Image.Image) -> PIL.Image.Image:
        """Returns the image within `max_pixels`, unless the processor sees to that."""
        return image if self.overrides else shrink_to(image, self.max_pixels)

    @property
    def _token_edge(self) -> int:
        """The side, in pixels, of the square that one token covers, where it is known."""
        if self.is_tiled:
            return self.config.vision_config.patch_size * self.config.scale_factor
        return self.image_processor.patch_size * self.image_processor.merge_size if self.is_grid else 1


def shrink_to(image: PIL.Image.Image, max_pixels: float | None) -> PIL.Image.Image:
    """Returns the image with at most that many pixels, in the same proportions."""
    scale = math.sqrt((max_pixels or math.inf) / (image.width * image.height))
    return image if scale >= 1 else image.resize((max(int(image.width * scale), 1), max(int(image.height * scale), 1)))
