"""Splits a batch that has images, so that each micro-batch gets the pixels of its own rows."""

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
    """Returns the batch without its image tensors."""
    return {name: tensor for name, tensor in batch.items() if name not in (*IMAGE_INPUT_KEYS, TOKEN_TYPES_KEY)}


def split_with_images(
    batch: Batch, split_text: Callable[[Batch], list[MicroBatch]], vision: VisionProcessor, base: Any
) -> list[MicroBatch]:
    """Splits the text with `split_text`, and gives each micro-batch its images.

    During the split, the image tokens of row r have the id -1 - r. Rows then share a prefix only up to their first
    image, and a micro-batch's ids show whose images it holds.
    """
    ids = batch["input_ids"]
    is_image = (ids == vision.token_id) & batch.get("attention_mask", torch.ones_like(ids)).bool()
    row_markers = -1 - torch.arange(len(ids), device=ids.device).unsqueeze(1)
    counts = is_image.sum(1).tolist()
    positions = _grid_positions(batch, base) if IMAGE_GRID_KEY in batch and any(counts) else None
    micro_batches = []
    for micro_batch in split_text(text_inputs(batch) | {"input_ids": torch.where(is_image, row_markers, ids)}):
        marked_ids = micro_batch.inputs["input_ids"]
        markers, token_counts = (
            result.tolist() for result in marked_ids[marked_ids < 0].unique_consecutive(return_counts=True)
        )
        starts = [sum(counts[: -1 - marker]) for marker in markers]
        images = concat_inputs(
            [
                _slice_images(batch, start, start + count, sum(counts))
                for start, count in zip(starts, token_counts, strict=True)
            ]
        )
        text = micro_batch.inputs | {"input_ids": marked_ids.masked_fill(marked_ids < 0, vision.token_id)}
        if micro_batch.layout is None:
            micro_batches.append(_merge_padded(micro_batch, text, images, vision))
        elif images or not vision.always_run_vision or vision.family.images_first:
            if positions is not None:
                text["position_ids"] = _packed_positions(micro_batch, micro_batch.layout, positions)
            micro_batches.append(replace(micro_batch, inputs=vision.merge_inputs(text, images)))
        else:
            micro_batches.append(_with_dummy_image(micro_batch, micro_batch.layout, vision))
    return micro_batches


def _slice_images(batch: Batch, first: int, last: int, total: int) -> ModelInputs:
    """Returns the images behind the batch's image tokens `first` to `last`. Each token covers equally many pixels."""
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
    """Returns the model's own multimodal RoPE positions, (3, rows, length)."""
    inputs = {name: batch[name] for name in (IMAGE_GRID_KEY, TOKEN_TYPES_KEY, "attention_mask")}
    return base.base_model.get_rope_index(batch["input_ids"], **inputs)[0].cpu()


def _packed_positions(micro_batch: MicroBatch, layout: Layout, grid_positions: Tensor) -> Tensor:
    ids, row_positions = micro_batch.inputs["input_ids"][0], micro_batch.inputs["position_ids"][0]
    positions = row_positions.repeat(3, 1)
    for segment in layout.segments:
        slots = slice(segment.start, segment.stop)
        if (marker := int(ids[slots].min())) < 0:
            positions[:, slots] = grid_positions[:, -1 - marker, row_positions[slots]]
    return positions.unsqueeze(1)


def _merge_padded(
    micro_batch: MicroBatch, text: ModelInputs, images: ModelInputs, vision: VisionProcessor
) -> MicroBatch:
    inputs = vision.merge_inputs(text, images)
    old_width, new_width = text["input_ids"].shape[1], inputs["input_ids"].shape[1]
    return replace(
        micro_batch,
        inputs=inputs,
        label_slots=micro_batch.label_slots // old_width * new_width + micro_batch.label_slots % old_width,
    )


def _with_dummy_image(micro_batch: MicroBatch, layout: Layout, vision: VisionProcessor) -> MicroBatch:
    """Appends a dummy image, so that the vision tower runs on every rank, as a row that no other attends to."""
    ids, images = vision.dummy_image
    start, stop = micro_batch.tokens, micro_batch.tokens + len(ids)
    added = {"input_ids": torch.tensor([ids]), "position_ids": torch.arange(len(ids)).unsqueeze(0)}
    text = {name: torch.cat([micro_batch.inputs[name], tensor], 1) for name, tensor in added.items()}
    segments = (*layout.segments, Segment(start, stop, torch.arange(start, stop)))
    visible_until = torch.cat([layout.visible_until, torch.full((len(ids),), stop)])
    return replace(
        micro_batch, inputs=vision.merge_inputs(text, images), layout=Layout(segments, visible_until), tokens=stop
    )
