"""Cutting a batch with images: each micro-batch takes the pixels of its own rows."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ftswift.data.images.processor import (
    IMAGE_GRID_KEY,
    IMAGE_INPUT_KEYS,
    TOKEN_TYPES_KEY,
    ModelInputs,
    VisionProcessor,
    concat_inputs,
)
from ftswift.fast.batching import Batch, MicroBatch
from ftswift.fast.packing import Layout, Segment


def text_inputs(batch: Batch) -> ModelInputs:
    return {name: tensor for name, tensor in batch.items() if name not in (*IMAGE_INPUT_KEYS, TOKEN_TYPES_KEY)}


def split_with_images(
    batch: Batch, cut: Callable[[Batch], list[MicroBatch]], vision: VisionProcessor, base: Any
) -> list[MicroBatch]:
    """While it is cut, row r has the id -1 - r for its image tokens. So rows share a prefix only up to their first
    image, and a micro-batch shows whose images it holds."""
    ids = batch["input_ids"]
    is_image = (ids == vision.token_id) & batch.get("attention_mask", torch.ones_like(ids)).bool()
    owners = -1 - torch.arange(len(ids), device=ids.device).unsqueeze(1)
    counts = is_image.sum(1).tolist()
    positions = _grid_positions(batch, base) if IMAGE_GRID_KEY in batch and any(counts) else None
    parts = []
    for part in cut(text_inputs(batch) | {"input_ids": torch.where(is_image, owners, ids)}):
        marked = part.inputs["input_ids"]
        found, kept = (each.tolist() for each in marked[marked < 0].unique_consecutive(return_counts=True))
        starts = [sum(counts[: -1 - owner]) for owner in found]
        images = concat_inputs([_images_at(batch, at, at + n, sum(counts)) for at, n in zip(starts, kept, strict=True)])
        text = part.inputs | {"input_ids": marked.masked_fill(marked < 0, vision.token_id)}
        if part.layout is None:
            parts.append(_padded(part, text, images, vision))
        elif images or not vision.always_run_vision or vision.family.images_first:
            if positions is not None:
                text["position_ids"] = _packed_positions(part, part.layout, positions)
            parts.append(replace(part, inputs=vision.merge_inputs(text, images)))
        else:
            parts.append(_with_blank_segment(part, part.layout, vision))
    return parts


def _images_at(batch: Batch, first: int, last: int, total: int) -> ModelInputs:
    """Those behind the batch's image tokens from `first` to `last`. Each token stands for equally many pixels."""
    images = {}
    for name in batch.keys() & set(IMAGE_INPUT_KEYS):
        tensor = batch[name]
        if name == IMAGE_GRID_KEY:
            ends = tensor.prod(1).cumsum(0) * total // len(batch["pixel_values"])
            images[name] = tensor[(first < ends) & (ends <= last)]
        else:
            images[name] = tensor[first * len(tensor) // total : last * len(tensor) // total]
    return images


def _grid_positions(batch: Batch, base: Any) -> Tensor:
    """(3, rows, length), from the model itself."""
    given = {name: batch[name] for name in (IMAGE_GRID_KEY, TOKEN_TYPES_KEY, "attention_mask")}
    return base.base_model.get_rope_index(batch["input_ids"], **given)[0].cpu()


def _packed_positions(part: MicroBatch, layout: Layout, by_row: Tensor) -> Tensor:
    ids, along_row = part.inputs["input_ids"][0], part.inputs["position_ids"][0]
    positions = along_row.repeat(3, 1)
    for segment in layout.segments:
        slots = slice(segment.start, segment.stop)
        if (owner := int(ids[slots].min())) < 0:
            positions[:, slots] = by_row[:, -1 - owner, along_row[slots]]
    return positions.unsqueeze(1)


def _padded(part: MicroBatch, text: ModelInputs, images: ModelInputs, vision: VisionProcessor) -> MicroBatch:
    inputs = vision.merge_inputs(text, images)
    before, after = text["input_ids"].shape[1], inputs["input_ids"].shape[1]
    return replace(part, inputs=inputs, label_slots=part.label_slots // before * after + part.label_slots % before)


def _with_blank_segment(part: MicroBatch, layout: Layout, vision: VisionProcessor) -> MicroBatch:
    """As a row of its own, which no other attends to."""
    ids, images = vision.dummy_image
    start, stop = part.tokens, part.tokens + len(ids)
    added = {"input_ids": torch.tensor([ids]), "position_ids": torch.arange(len(ids)).unsqueeze(0)}
    text = {name: torch.cat([part.inputs[name], tensor], 1) for name, tensor in added.items()}
    segments = (*layout.segments, Segment(start, stop, torch.arange(start, stop)))
    visible_until = torch.cat([layout.visible_until, torch.full((len(ids),), stop)])
    return replace(part, inputs=vision.merge_inputs(text, images), layout=Layout(segments, visible_until), tokens=stop)
