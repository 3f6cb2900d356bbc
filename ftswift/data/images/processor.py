"""Wraps a vision-language model's processor: it gives an image's or video's token ids and tensors."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import PIL.Image
import torch

from ftswift.arguments.vision import ImageSettings
from ftswift.data.constants import IGNORE_INDEX
from ftswift.data.conversation import is_video
from ftswift.data.images.inputs import TOKEN_COUNTS, ModelInputs, concat_inputs, with_lengths, without_lengths
from ftswift.data.images.references import MAX_IMAGE_PIXELS, open_image, upright_size
from ftswift.data.images.sizing import IMAGE_GRID_KEY, ImageSizing
from ftswift.data.images.video_processor import VideoProcessor
from ftswift.utils.json_files import read_json

BOUNDARY_TOKENS = ("<im_start>", "<im_end>")
PROCESSOR_CONFIG, IMAGE_CONFIG = "processor_config.json", "preprocessor_config.json"
PROCESSOR_FILES = (PROCESSOR_CONFIG, IMAGE_CONFIG, "video_preprocessor_config.json")
TOKEN_TYPE_KEYS = ("mm_token_type_ids", "token_type_ids")
IMAGE_TYPE, VIDEO_TYPE = 1, 2
DUMMY_IMAGE_SIZE = (56, 56)
# A processor that gives all of these the same tokens resizes every image to one size.
PROBE_SIZES = (DUMMY_IMAGE_SIZE, (1600, 400), (1200, 1200), (640, 480), (300, 700), (1000, 330))


class Encoded(NamedTuple):
    """What the processor makes of one image or video."""

    ids: list[int]
    tensors: ModelInputs


@dataclass(frozen=True, kw_only=True)
class VisionProcessor:
    """Turns images and videos into token ids and pixel tensors for one model, one item at a time."""

    config: Any
    tokenizer: Any
    sizing: ImageSizing
    processor: Any
    """The full processor, or None where the config gives an image's token count. Qwen's needs torchvision."""
    videos: VideoProcessor
    folder: Path
    settings: ImageSettings
    always_run_vision: bool = False
    """Whether a batch without images gets a dummy one, since other ranks or a backward pass wait for the vision
    modules.
    """
    _ids_by_size: dict[tuple[int, int], list[int]] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        for name, value in self.sizing.processor_overrides.items():  # as an argument of a call, it is ignored
            setattr(self.processor, name, value)

    # Tokens

    @property
    def images_first(self) -> bool:
        """Whether images come before all text, and the model cannot run without one."""
        return takes_images_first(self.config)

    @property
    def token_id(self) -> int:
        """The id of the token that the model replaces with an image's features."""
        return self.config.image_token_id

    @cached_property
    def token(self) -> str:
        """The text of that token."""
        return self.tokenizer.convert_ids_to_tokens(self.token_id)

    @property
    def media_token_ids(self) -> list[int]:
        """That id, and the one for a video's features if the model has its own."""
        video_token_id: Any = getattr(self.config, "video_token_id", None)
        return [self.token_id] + [video_token_id] * (video_token_id not in (None, self.token_id))

    @cached_property
    def media_tokens(self) -> list[str]:
        """The text of those that the tokenizer has."""
        return list(filter(None, map(self.tokenizer.convert_ids_to_tokens, self.media_token_ids)))

    @cached_property
    def placeholder(self) -> str:
        """The token that the chat template writes for an image, and that the processor expands."""
        return str(getattr(self.processor, "image_token", None) or self.token)

    @cached_property
    def placeholder_id(self) -> int:
        """The id of that token."""
        return self.tokenizer.convert_tokens_to_ids(self.placeholder)

    @property
    def brackets(self) -> list[int]:
        """The token ids that the chat template writes before and after an image, if any."""
        ids: list[Any] = [getattr(self.config, f"vision_{edge}_token_id", None) for edge in ("start", "end")]
        return ids if self.sizing.is_grid and None not in ids else []

    @property
    def placeholder_text(self) -> str:
        """The text that stands for one image in a rendered conversation."""
        ids = [*self.brackets[:1], self.placeholder_id, *self.brackets[1:]]
        return "" if self.images_first else "".join(self.tokenizer.convert_ids_to_tokens(ids))

    @property
    def spaced_placeholder(self) -> str:
        """The placeholder in the plain text that the processor puts around an image, such as Gemma 3's line breaks.

        That text joins the conversation before it is tokenized, since it may merge with the words beside it.
        """
        return self.placeholder.join(map(self.tokenizer.decode, self._margins))

    @property
    def fingerprint(self) -> Any:
        """The settings and configs that decide an image's tokens, for use in a cache key."""
        return self.settings, self.config.to_json_string(), self._processor_files(), self.videos.why_unavailable

    def token_ids(self, reference: str) -> list[int]:
        """Returns the token ids that replace an image's placeholder, or a video's with its brackets."""
        ids = self._encode(reference).ids if is_video(reference) else self._ids_for_size(upright_size(reference))
        start, end = self.tokenizer.convert_tokens_to_ids(list(BOUNDARY_TOKENS))
        return [start, *ids, end] if self.settings.use_im_start_end else ids

    # Tensors

    def image_inputs(self, references: Sequence[str]) -> ModelInputs:
        """Loads images and videos, and returns their tensors. None give an empty dict."""
        return concat_inputs([self._with_lengths(self._encode(reference)) for reference in references])

    @cached_property
    def dummy_image(self) -> Encoded:
        """The image tokens and pixel tensors of the cheapest image that the model takes."""
        return Encoded([token for token in self._dummy.ids if token == self.token_id], self._with_lengths(self._dummy))

    @cached_property
    def token_type_keys(self) -> list[str]:
        """The processor's outputs that mark each token as text, image or video."""
        if self.processor is None:
            return list(TOKEN_TYPE_KEYS[:1]) * self.sizing.is_grid
        outputs = self.call_processor(self.placeholder, [_gradient(DUMMY_IMAGE_SIZE)], cheapest=True)
        return [name for name in TOKEN_TYPE_KEYS if name in outputs and outputs[name].any()]

    def merge_inputs(
        self, text: ModelInputs, images: ModelInputs, *, padding_side: str = "right", keep_lengths: bool = False
    ) -> ModelInputs:
        """Combines text and image tensors into a model's inputs. `keep_lengths` is for a batch that may be split.

        A dummy image, where one is needed, goes into masked columns on the side of the padding.
        """
        if not images and (self.always_run_vision or self.images_first):
            ids, images = self.dummy_image
            images = images | {TOKEN_COUNTS: torch.tensor([0])}
            text = text if self.images_first else self._add_masked_columns(text, ids, padding_side)
        types = dict.fromkeys(self.token_type_keys, self.token_types(text["input_ids"]))
        return text | (images if keep_lengths else without_lengths(images)) | types

    def token_types(self, ids: torch.Tensor) -> torch.Tensor:
        """Marks each token as text (0), image or video, as the processor does."""
        types = torch.isin(ids, ids.new_tensor(self._image_type_ids)) * IMAGE_TYPE
        return types.masked_fill(torch.isin(ids, ids.new_tensor(self.media_token_ids[1:])), VIDEO_TYPE)

    def call_processor(self, text: str, images: Sequence[PIL.Image.Image], *, cheapest: bool = False) -> dict[str, Any]:
        """Returns all of the full processor's outputs for one text."""
        settings = self.sizing.overrides | ({"do_image_splitting": False} if cheapest and self.sizing.is_tiled else {})
        return dict(
            self.processor(
                text=[text], images=[list(images)], add_special_tokens=False, return_tensors="pt", **settings
            )
        )

    def encode_image(self, image: PIL.Image.Image, *, cheapest: bool = False) -> Encoded:
        """Returns an image's token ids, with any plain text around them, and every other output of the processor."""
        if self.processor is None:
            tensors = dict(self.sizing.image_processor([image], return_tensors="pt", **self.sizing.overrides))
            if self.images_first:
                return Encoded([self.token_id] * self.config.num_query_tokens, tensors)
            count = int(tensors[IMAGE_GRID_KEY].prod()) // self.sizing.image_processor.merge_size**2
            return Encoded([self.token_id] * count, tensors)
        outputs = self.call_processor(self.placeholder, [image], cheapest=cheapest)
        tensors = _media_outputs(outputs)
        if self.sizing.is_tiled:  # a tile to a row, so that no image is padded to another's number of tiles
            tensors = {
                name: (it.bool() if name.endswith("mask") else it).transpose(0, 1) for name, it in tensors.items()
            }
        return Encoded(outputs["input_ids"][0].tolist(), tensors)

    def without_margins(self, ids: list[int]) -> list[int]:
        """Returns an image's ids without the plain text that `spaced_placeholder` has."""
        before, after = self._margins
        if ids[: len(before)] != before or ids[len(ids) - len(after) :] != after:
            raise ValueError("it writes other text around this image than around others")
        return ids[len(before) : len(ids) - len(after)]

    def save(self, folder: Path) -> None:
        """Writes the processor's config files into `folder`."""
        for name, text in self._processor_files().items():
            (folder / name).write_text(text, encoding="utf-8")

    def _processor_files(self) -> dict[str, str]:
        """Returns the processor's configs, edited so that transformers alone sizes images as `--max_pixels` did."""
        files = {name: read_json(self.folder / name) for name in PROCESSOR_FILES if (self.folder / name).is_file()}
        for settings in (files.get(IMAGE_CONFIG, {}), files.get(PROCESSOR_CONFIG, {}).get("image_processor", {})):
            for legacy_key in ("min_pixels", "max_pixels") if self.sizing.overrides else ():  # which win over `size`
                settings.pop(legacy_key, None)
            settings |= self.sizing.overrides
        files.get(PROCESSOR_CONFIG, {}).pop("chat_template", None)  # the tokenizer saves the one in use
        if self.sizing.processor_overrides:
            files.setdefault(PROCESSOR_CONFIG, {}).update(self.sizing.processor_overrides)
        return {name: json.dumps(content, indent=2) + "\n" for name, content in files.items()}

    def _encode(self, reference: str) -> Encoded:
        if not is_video(reference):
            return self.encode_image(self.sizing.shrink(open_image(reference)))
        outputs = self.videos.encode(reference, self.placeholder, self.placeholder_text)
        return Encoded(outputs["input_ids"][0].tolist(), _media_outputs(outputs))

    def _with_lengths(self, encoded: Encoded) -> ModelInputs:
        return with_lengths(encoded.tensors, sum(map(encoded.ids.count, self.media_token_ids)))

    def _ids_for_size(self, size: tuple[int, int]) -> list[int]:
        limits = getattr(self.sizing.image_processor, "size", None) or {}
        # CLIP's processor scales the short side to its own size before it crops, which makes a thin image huge.
        edge = 0 if limits.get("longest_edge") else limits.get("shortest_edge") or 0
        if edge**2 * max(size) > MAX_IMAGE_PIXELS * min(size):
            raise ValueError(f"it would enlarge {size[0]:,} x {size[1]:,} past {MAX_IMAGE_PIXELS:,} pixels")
        return self._blank_ids(DUMMY_IMAGE_SIZE if self._has_fixed_size else size)

    def _blank_ids(self, size: tuple[int, int]) -> list[int]:
        if size not in self._ids_by_size:
            blank = self.sizing.shrink(PIL.Image.new("RGB", size))
            self._ids_by_size[size] = self.without_margins(self.encode_image(blank).ids)
        return self._ids_by_size[size]

    @cached_property
    def _has_fixed_size(self) -> bool:
        varies = self.sizing.is_grid or self.sizing.is_tiled
        return (
            not varies and len({tuple(self.encode_image(PIL.Image.new("RGB", size)).ids) for size in PROBE_SIZES}) == 1
        )

    @cached_property
    def _dummy(self) -> Encoded:
        return self.encode_image(_gradient(DUMMY_IMAGE_SIZE), cheapest=True)

    @cached_property
    def _margins(self) -> tuple[list[int], list[int]]:
        marks = {
            self.token_id,
            *(i for i, token in self.tokenizer.added_tokens_decoder.items() if token.content.strip()),
        }
        before, after = (list(takewhile(lambda token: token not in marks, self._dummy.ids[::step])) for step in (1, -1))
        return before * bool(self.tokenizer.decode(before)), after[::-1] * bool(self.tokenizer.decode(after))

    @cached_property
    def _image_type_ids(self) -> list[int]:
        if self.processor is None or not self.token_type_keys:
            return [self.token_id]
        outputs = self.call_processor(self.placeholder, [_gradient(DUMMY_IMAGE_SIZE)], cheapest=True)
        return outputs["input_ids"][outputs[self.token_type_keys[0]] == IMAGE_TYPE].unique().tolist()

    def _add_masked_columns(self, text: ModelInputs, ids: list[int], side: str) -> ModelInputs:
        rows = text["input_ids"]
        columns = rows.new_full((len(rows), len(ids)), int(self.token_id == 0))
        columns[0] = torch.tensor(ids)
        added = {"input_ids": columns, "attention_mask": torch.zeros_like(columns)}
        added["labels"] = torch.full_like(columns, IGNORE_INDEX)
        order = 1 if side == "right" else -1
        return {name: torch.cat([tensor, added[name]][::order], 1) for name, tensor in text.items()}


def takes_images_first(config: Any) -> bool:
    """Tells whether the model is BLIP-2, whose processor writes the tokens of just one image, before the text."""
    return config.model_type == "blip-2"


def _media_outputs(outputs: dict[str, Any]) -> ModelInputs:
    return {name: it for name, it in outputs.items() if name not in ("input_ids", "attention_mask", *TOKEN_TYPE_KEYS)}


def _gradient(size: tuple[int, int]) -> PIL.Image.Image:
    return PIL.Image.linear_gradient("L").resize(size).convert("RGB")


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
