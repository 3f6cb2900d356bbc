"""A vision-language model's processor: the tokens that an image takes, and the tensors that go with them."""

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
from ftswift.data.images.references import open_image
from ftswift.data.templates.encoder import IGNORE_INDEX
from ftswift.models.vision.families import VisionFamily
from ftswift.utils.errors import InputError
from ftswift.utils.json_files import read_json

BOUNDARY_TOKENS = ("<im_start>", "<im_end>")
PROCESSOR_CONFIG, IMAGE_CONFIG = "processor_config.json", "preprocessor_config.json"
PROCESSOR_FILES = (PROCESSOR_CONFIG, IMAGE_CONFIG, "video_preprocessor_config.json")
IMAGE_GRID_KEY, TOKEN_TYPES_KEY = "image_grid_thw", "mm_token_type_ids"
IMAGE_INPUT_KEYS = ("pixel_values", "pixel_attention_mask", IMAGE_GRID_KEY)
BLANK_EDGE = 56

ModelInputs = dict[str, Tensor]


@dataclass(frozen=True, kw_only=True)
class VisionProcessor:
    """Each image input has the images, or their tiles or patches, end to end along its first axis."""

    family: VisionFamily
    config: Any
    tokenizer: Any
    image_processor: Any
    processor: Any
    """None where the config says how many tokens an image takes. Qwen's would need torchvision, for videos."""
    folder: Path
    settings: ImageSettings
    always_run_vision: bool = False
    """A batch without images gets a blank one, since other ranks or a backward pass wait for the vision modules."""
    _ids_by_size: dict[tuple[int, int], list[int]] = field(default_factory=dict, init=False)

    @property
    def token_id(self) -> int:
        return self.config.image_token_id

    @cached_property
    def token(self) -> str:
        return self.tokenizer.convert_ids_to_tokens(self.token_id)

    @property
    def brackets(self) -> list[int]:
        """What the chat template writes before and after an image."""
        is_grid = self.family.sizing == "grid"
        return [self.config.vision_start_token_id, self.config.vision_end_token_id] if is_grid else []

    @property
    def placeholder_text(self) -> str:
        ids = [*self.brackets[:1], self.token_id, *self.brackets[1:]]
        return "" if self.family.images_first else "".join(self.tokenizer.convert_ids_to_tokens(ids))

    @property
    def fingerprint(self) -> Any:
        return self.settings, self.config.to_json_string(), self._processor_files()

    def image_token_ids(self, size: tuple[int, int]) -> list[int]:
        size = (BLANK_EDGE, BLANK_EDGE) if self.family.sizing == "fixed" else size
        if size not in self._ids_by_size:
            ids = self._ids_of(PIL.Image.new("RGB", size))
            if self.settings.use_im_start_end:
                start, end = self.tokenizer.convert_tokens_to_ids(list(BOUNDARY_TOKENS))
                ids = [start, *ids, end]
            self._ids_by_size[size] = ids
        return self._ids_by_size[size]

    def image_inputs(self, references: Sequence[str]) -> ModelInputs:
        return concat_inputs([self._tensors(self._bounded(open_image(reference))) for reference in references])

    @cached_property
    def dummy_image(self) -> tuple[list[int], ModelInputs]:
        """The cheapest image: its tokens and its inputs."""
        image = PIL.Image.linear_gradient("L").resize((BLANK_EDGE, BLANK_EDGE)).convert("RGB")
        one_tile = {"do_image_splitting": False} if self.family.sizing == "tiles" else {}
        ids = [token for token in self._ids_of(image, **one_tile) if token == self.token_id]
        return ids, self._tensors(image, **one_tile)

    def merge_inputs(self, text: ModelInputs, images: ModelInputs, *, padding_side: str = "right") -> ModelInputs:
        """A model's inputs. A blank image lies in masked columns, on the side of the padding."""
        if not images and (self.always_run_vision or self.family.images_first):
            ids, images = self.dummy_image
            text = text if self.family.images_first else self._with_masked(text, ids, padding_side)
        types = {TOKEN_TYPES_KEY: (text["input_ids"] == self.token_id).long()} if IMAGE_GRID_KEY in images else {}
        return text | images | types

    def save(self, folder: Path) -> None:
        for name, text in self._processor_files().items():
            (folder / name).write_text(text, encoding="utf-8")

    def _processor_files(self) -> dict[str, str]:
        """The model's own, changed so that transformers alone sizes images as `--max_pixels` did."""
        files = {name: read_json(self.folder / name) for name in PROCESSOR_FILES if (self.folder / name).is_file()}
        for settings in (files.get(IMAGE_CONFIG, {}), files.get(PROCESSOR_CONFIG, {}).get("image_processor", {})):
            for older in ("min_pixels", "max_pixels") if self._sizes else ():  # they would win over `size`
                settings.pop(older, None)
            settings |= self._sizes
        files.get(PROCESSOR_CONFIG, {}).pop("chat_template", None)  # the tokenizer saves the one in use
        if self._tile_tokens:
            files.setdefault(PROCESSOR_CONFIG, {}).update(self._tile_tokens)
        return {name: json.dumps(content, indent=2) + "\n" for name, content in files.items()}

    def __post_init__(self) -> None:
        if (most := self.settings.max_pixels) is not None and most < self._token_edge**2:
            raise InputError(f"--max_pixels is {most}; this model needs {self._token_edge**2} for a single token.")
        for name, value in self._tile_tokens.items():  # as an argument of a call, it is ignored
            setattr(self.processor, name, value)

    @property
    def _token_edge(self) -> int:
        """In pixels."""
        if self.family.sizing == "tiles":
            return self.config.vision_config.patch_size * self.config.scale_factor
        return self.image_processor.patch_size * self.image_processor.merge_size if self.family.sizing == "grid" else 1

    @cached_property
    def _sizes(self) -> dict[str, Any]:
        """These processors would enlarge a shrunk image again, so they are told the bound."""
        most, size = self.settings.max_pixels, self.image_processor.size
        if most is None or self.family.sizing == "fixed":
            return {}
        if self.family.sizing == "grid":
            least, most = min(size["shortest_edge"], most), min(size["longest_edge"], most)
            return {"size": {"shortest_edge": least, "longest_edge": most}}
        edge, tile = min(math.isqrt(most), size["longest_edge"]), self.image_processor.max_image_size["longest_edge"]
        if edge >= 2 * tile:
            return {"size": {"longest_edge": edge // tile * tile}}
        one = {"longest_edge": min(edge // self._token_edge * self._token_edge, tile)}
        return {"size": one, "max_image_size": one, "do_image_splitting": False}

    @property
    def _tile_tokens(self) -> dict[str, int]:
        tile = self._sizes.get("max_image_size")
        return {"image_seq_len": (tile["longest_edge"] // self._token_edge) ** 2} if tile else {}

    def _bounded(self, image: PIL.Image.Image) -> PIL.Image.Image:
        scale = math.sqrt((self.settings.max_pixels or math.inf) / (image.width * image.height))
        if scale >= 1 or self._sizes:
            return image
        return image.resize((max(int(image.width * scale), 1), max(int(image.height * scale), 1)))

    def _ids_of(self, image: PIL.Image.Image, **changes: Any) -> list[int]:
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
            images_kwargs=self._sizes | changes,
        )
        return list(encoded["input_ids"][0])

    def _tensors(self, image: PIL.Image.Image, **changes: Any) -> ModelInputs:
        made = self.image_processor([image], return_tensors="pt", **self._sizes | changes)
        tensors = {name: made[name] for name in IMAGE_INPUT_KEYS if name in made}
        if self.family.sizing == "tiles":  # a tile to a row, so that no image is padded to another's number of tiles
            tensors = {name: tensor.transpose(0, 1) for name, tensor in tensors.items()}
        return {name: tensor.bool() if name.endswith("mask") else tensor for name, tensor in tensors.items()}

    def _with_masked(self, text: ModelInputs, ids: list[int], side: str) -> ModelInputs:
        rows = text["input_ids"]
        columns = rows.new_full((len(rows), len(ids)), int(self.token_id == 0))
        columns[0] = torch.tensor(ids)
        added = {"input_ids": columns, "attention_mask": torch.zeros_like(columns)}
        added["labels"] = torch.full_like(columns, IGNORE_INDEX)
        order = 1 if side == "right" else -1
        return {name: torch.cat([tensor, added[name]][::order], 1) for name, tensor in text.items()}


def concat_inputs(several: Sequence[Mapping[str, Tensor]]) -> ModelInputs:
    return {name: torch.cat([each[name] for each in several]) for name in (several[0] if several else ())}


def has_processor(folder: Path) -> bool:
    return any((folder / name).is_file() for name in (PROCESSOR_CONFIG, IMAGE_CONFIG))


def processors_template(folder: Path) -> str | None:
    """One that the tokenizer does not read. Both read chat_template.jinja."""
    files = [folder / name for name in ("chat_template.json", PROCESSOR_CONFIG) if (folder / name).is_file()]
    found = (read_json(file, "restore it").get("chat_template") for file in files)
    return None if (folder / "chat_template.jinja").is_file() else next(filter(None, found), None)
