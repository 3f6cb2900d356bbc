"""Wraps a vision-language model's processor: it gives an image's token ids, and the tensors that go with them."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import PIL.Image
import torch
from torch import Tensor

from ftswift.arguments.vision import ImageSettings
from ftswift.data.constants import IGNORE_INDEX
from ftswift.data.images.references import MAX_IMAGE_PIXELS, open_image
from ftswift.models.vision.families import VisionFamily
from ftswift.utils.errors import InputError
from ftswift.utils.json_files import read_json

BOUNDARY_TOKENS = ("<im_start>", "<im_end>")
PROCESSOR_CONFIG, IMAGE_CONFIG = "processor_config.json", "preprocessor_config.json"
PROCESSOR_FILES = (PROCESSOR_CONFIG, IMAGE_CONFIG, "video_preprocessor_config.json")
IMAGE_GRID_KEY, TOKEN_TYPES_KEY = "image_grid_thw", "mm_token_type_ids"
IMAGE_INPUT_KEYS = ("pixel_values", "pixel_attention_mask", IMAGE_GRID_KEY)
DUMMY_IMAGE_EDGE = 56

ModelInputs = dict[str, Tensor]


@dataclass(frozen=True, kw_only=True)
class VisionProcessor:
    """Turns images into token ids and pixel tensors for one model.

    Each image input has the images, or their tiles or patches, concatenated along its first axis.
    """

    family: VisionFamily
    config: Any
    tokenizer: Any
    image_processor: Any
    processor: Any
    """The full processor, or None where the config gives an image's token count.

    Qwen's needs torchvision, for videos.
    """
    folder: Path
    settings: ImageSettings
    always_run_vision: bool = False
    """Whether a batch without images gets a dummy one, since other ranks or a backward pass wait for the vision
    modules.
    """
    _ids_by_size: dict[tuple[int, int], list[int]] = field(default_factory=dict, init=False)

    @property
    def token_id(self) -> int:
        """The id of the image token."""
        return self.config.image_token_id

    @cached_property
    def token(self) -> str:
        """The text of the image token."""
        return self.tokenizer.convert_ids_to_tokens(self.token_id)

    @property
    def brackets(self) -> list[int]:
        """The token ids that the chat template writes before and after an image, if any."""
        is_grid = self.family.sizing == "grid"
        return [self.config.vision_start_token_id, self.config.vision_end_token_id] if is_grid else []

    @property
    def placeholder_text(self) -> str:
        """The text that stands for one image in a rendered conversation."""
        ids = [*self.brackets[:1], self.token_id, *self.brackets[1:]]
        return "" if self.family.images_first else "".join(self.tokenizer.convert_ids_to_tokens(ids))

    @property
    def fingerprint(self) -> Any:
        """The settings and configs that decide an image's tokens, for use in a cache key."""
        return self.settings, self.config.to_json_string(), self._processor_files()

    def image_token_ids(self, size: tuple[int, int]) -> list[int]:
        """Returns the token ids for an image of this (width, height)."""
        if self.family.sizing == "fixed":
            # CLIP's processor scales the short side to its own size before it crops, which makes a thin image huge.
            edge = self.image_processor.size.get("shortest_edge") or 0
            if edge**2 * max(size) > MAX_IMAGE_PIXELS * min(size):
                raise ValueError(f"it would enlarge {size[0]:,} x {size[1]:,} past {MAX_IMAGE_PIXELS:,} pixels")
            size = (DUMMY_IMAGE_EDGE, DUMMY_IMAGE_EDGE)
        if size not in self._ids_by_size:
            ids = self._token_ids(PIL.Image.new("RGB", size))
            if self.settings.use_im_start_end:
                start, end = self.tokenizer.convert_tokens_to_ids(list(BOUNDARY_TOKENS))
                ids = [start, *ids, end]
            self._ids_by_size[size] = ids
        return self._ids_by_size[size]

    def image_inputs(self, references: Sequence[str]) -> ModelInputs:
        """Loads images and returns their pixel tensors. No images give an empty dict."""
        return concat_inputs([self._tensors(self._shrink(open_image(reference))) for reference in references])

    @cached_property
    def dummy_image(self) -> tuple[list[int], ModelInputs]:
        """The token ids and pixel tensors of the cheapest image that the model takes."""
        image = PIL.Image.linear_gradient("L").resize((DUMMY_IMAGE_EDGE, DUMMY_IMAGE_EDGE)).convert("RGB")
        one_tile = {"do_image_splitting": False} if self.family.sizing == "tiles" else {}
        ids = [token for token in self._token_ids(image, **one_tile) if token == self.token_id]
        return ids, self._tensors(image, **one_tile)

    def merge_inputs(self, text: ModelInputs, images: ModelInputs, *, padding_side: str = "right") -> ModelInputs:
        """Combines text and image tensors into a model's inputs.

        A dummy image, where one is needed, goes into masked columns on the side of the padding.
        """
        if not images and (self.always_run_vision or self.family.images_first):
            ids, images = self.dummy_image
            text = text if self.family.images_first else self._add_masked_columns(text, ids, padding_side)
        types = {TOKEN_TYPES_KEY: (text["input_ids"] == self.token_id).long()} if IMAGE_GRID_KEY in images else {}
        return text | images | types

    def save(self, folder: Path) -> None:
        """Writes the processor's config files into `folder`."""
        for name, text in self._processor_files().items():
            (folder / name).write_text(text, encoding="utf-8")

    def _processor_files(self) -> dict[str, str]:
        """Returns the processor's configs, edited so that transformers alone sizes images as `--max_pixels` did."""
        files = {name: read_json(self.folder / name) for name in PROCESSOR_FILES if (self.folder / name).is_file()}
        for settings in (files.get(IMAGE_CONFIG, {}), files.get(PROCESSOR_CONFIG, {}).get("image_processor", {})):
            for legacy_key in (
                ("min_pixels", "max_pixels") if self._size_overrides else ()
            ):  # they would win over `size`
                settings.pop(legacy_key, None)
            settings |= self._size_overrides
        files.get(PROCESSOR_CONFIG, {}).pop("chat_template", None)  # the tokenizer saves the one in use
        if self._tile_tokens:
            files.setdefault(PROCESSOR_CONFIG, {}).update(self._tile_tokens)
        return {name: json.dumps(content, indent=2) + "\n" for name, content in files.items()}

    def __post_init__(self) -> None:
        if (max_pixels := self.settings.max_pixels) is not None and max_pixels < self._token_edge**2:
            raise InputError(
                f"--max_pixels is {max_pixels}; this model needs {self._token_edge**2} for a single token."
            )
        for name, value in self._tile_tokens.items():  # as an argument of a call, it is ignored
            setattr(self.processor, name, value)

    @property
    def _token_edge(self) -> int:
        """The side, in pixels, of the square that one token covers."""
        if self.family.sizing == "tiles":
            return self.config.vision_config.patch_size * self.config.scale_factor
        return self.image_processor.patch_size * self.image_processor.merge_size if self.family.sizing == "grid" else 1

    @cached_property
    def _size_overrides(self) -> dict[str, Any]:
        """The size overrides for `--max_pixels`. These processors would enlarge a shrunk image again without them."""
        max_pixels, size = self.settings.max_pixels, self.image_processor.size
        if max_pixels is None or self.family.sizing == "fixed":
            return {}
        if self.family.sizing == "grid":
            min_pixels, max_pixels = min(size["shortest_edge"], max_pixels), min(size["longest_edge"], max_pixels)
            return {"size": {"shortest_edge": min_pixels, "longest_edge": max_pixels}}
        edge, tile = (
            min(math.isqrt(max_pixels), size["longest_edge"]),
            self.image_processor.max_image_size["longest_edge"],
        )
        if edge >= 2 * tile:
            return {"size": {"longest_edge": edge // tile * tile}}
        tile_size = {"longest_edge": min(edge // self._token_edge * self._token_edge, tile)}
        return {"size": tile_size, "max_image_size": tile_size, "do_image_splitting": False}

    @property
    def _tile_tokens(self) -> dict[str, int]:
        tile = self._size_overrides.get("max_image_size")
        return {"image_seq_len": (tile["longest_edge"] // self._token_edge) ** 2} if tile else {}

    def _shrink(self, image: PIL.Image.Image) -> PIL.Image.Image:
        scale = math.sqrt((self.settings.max_pixels or math.inf) / (image.width * image.height))
        if scale >= 1 or self._size_overrides:
            return image
        return image.resize((max(int(image.width * scale), 1), max(int(image.height * scale), 1)))

    def _token_ids(self, image: PIL.Image.Image, **overrides: Any) -> list[int]:
        if self.family.images_first:
            return [self.token_id] * self.config.num_query_tokens
        if self.processor is None:
            return [self.token_id] * (
                int(self._tensors(image)[IMAGE_GRID_KEY].prod()) // self.image_processor.merge_size**2
            )
        encoded = self.processor(
            text=[self.token],
            images=[[image]],
            add_special_tokens=False,
            images_kwargs=self._size_overrides | overrides,
        )
        return list(encoded["input_ids"][0])

    def _tensors(self, image: PIL.Image.Image, **overrides: Any) -> ModelInputs:
        processed = self.image_processor([image], return_tensors="pt", **self._size_overrides | overrides)
        tensors = {name: processed[name] for name in IMAGE_INPUT_KEYS if name in processed}
        if self.family.sizing == "tiles":  # a tile to a row, so that no image is padded to another's number of tiles
            tensors = {name: tensor.transpose(0, 1) for name, tensor in tensors.items()}
        return {name: tensor.bool() if name.endswith("mask") else tensor for name, tensor in tensors.items()}

    def _add_masked_columns(self, text: ModelInputs, ids: list[int], side: str) -> ModelInputs:
        rows = text["input_ids"]
        columns = rows.new_full((len(rows), len(ids)), int(self.token_id == 0))
        columns[0] = torch.tensor(ids)
        added = {"input_ids": columns, "attention_mask": torch.zeros_like(columns)}
        added["labels"] = torch.full_like(columns, IGNORE_INDEX)
        order = 1 if side == "right" else -1
        return {name: torch.cat([tensor, added[name]][::order], 1) for name, tensor in text.items()}


def concat_inputs(inputs: Sequence[Mapping[str, Tensor]]) -> ModelInputs:
    """Concatenates the tensors of several images along their first axis."""
    return {name: torch.cat([each[name] for each in inputs]) for name in (inputs[0] if inputs else ())}


def has_processor(folder: Path) -> bool:
    """Tells whether a folder has processor config files."""
    return any((folder / name).is_file() for name in (PROCESSOR_CONFIG, IMAGE_CONFIG))


def read_processor_template(folder: Path) -> str | None:
    """Returns a chat template that only the processor would load, or None.

    The tokenizer reads chat_template.jinja too.
    """
    files = [folder / name for name in ("chat_template.json", PROCESSOR_CONFIG) if (folder / name).is_file()]
    found = (read_json(file, "restore it").get("chat_template") for file in files)
    return None if (folder / "chat_template.jinja").is_file() else next(filter(None, found), None)
