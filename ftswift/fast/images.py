"""Splits a batch that has images or videos, so that each micro-batch gets the pixels of its own rows."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ftswift.data.constants import IGNORE_INDEX
from ftswift.data.images.inputs import LENGTHS, TOKEN_COUNTS, ModelInputs, media_names, select_items
from ftswift.data.images.processor import TOKEN_TYPE_KEYS, VisionProcessor
from ftswift.fast.batching import Batch, MicroBatch
from ftswift.fast.packing import Layout, Segment


def text_inputs(batch: Batch) -> ModelInputs:
    """Returns the batch without the tensors that a `VisionProcessor` added."""
    added = {*media_names(batch), *TOKEN_TYPE_KEYS}
    return {name: tensor for name, tensor in batch.items() if name not in added and not name.startswith(LENGTHS)}


def split_with_images(
    batch: Batch, split_text: Callable[[Batch], list[MicroBatch]], vision: VisionProcessor, base: Any
) -> list[MicroBatch]:
    """Splits the text with `split_text`, and gives each micro-batch its images and videos.

    During the split, the tokens of the batch's item i have the id -1 - i. Rows then share a prefix only up to their
    first image, and a micro-batch's ids show which images it holds.
    """
    ids = batch["input_ids"]
    is_media = torch.isin(ids, ids.new_tensor(vision.media_token_ids))
    is_media &= batch.get("attention_mask", torch.ones_like(ids)).bool()
    counts = batch.get(TOKEN_COUNTS, ids.new_zeros(0)).to(ids.device)
    markers = (-1 - torch.arange(len(counts), device=ids.device)).repeat_interleave(counts)
    token_of = dict(zip(markers.tolist(), ids[is_media].tolist(), strict=True))
    row_of = dict(zip(markers.tolist(), is_media.nonzero()[:, 0].tolist(), strict=True))
    positions = _multimodal_positions(batch, base) if row_of else None
    micro_batches = []
    for micro_batch in split_text(text_inputs(batch) | {"input_ids": ids.masked_scatter(is_media, markers)}):
        marked_ids = micro_batch.inputs["input_ids"]
        own = marked_ids[marked_ids < 0]
        images = select_items(batch, [-1 - marker for marker in own.unique_consecutive().tolist()])
        restored = marked_ids.masked_scatter(marked_ids < 0, own.new_tensor([token_of[each] for each in own.tolist()]))
        text = micro_batch.inputs | {"input_ids": restored}
        if micro_batch.layout is None:
            micro_batches.append(_merge_padded(micro_batch, text, images, vision))
        elif images or not vision.always_run_vision or vision.images_first:
            if positions is not None:
                text["position_ids"] = _packed_positions(micro_batch, micro_batch.layout, positions, row_of)
            micro_batches.append(replace(micro_batch, inputs=_merge_packed(text, images, vision)))
        else:
            micro_batches.append(_with_dummy_image(micro_batch, micro_batch.layout, vision))
    return micro_batches


def separate_image_rows(batch: Batch, group_ids: Sequence[int] | None) -> tuple[Batch, Batch]:
    """Takes a batch during that split. Returns it with labels only in the groups without an image, and in the rest."""
    groups = torch.as_tensor(
        range(len(batch["labels"])) if group_ids is None else group_ids, device=batch["labels"].device
    )
    has_image = torch.isin(groups, groups[(batch["input_ids"] < 0).any(1)]).unsqueeze(1)
    text, images = (
        {**batch, "labels": batch["labels"].masked_fill(hidden, IGNORE_INDEX)} for hidden in (has_image, ~has_image)
    )
    return text, images


def _multimodal_positions(batch: Batch, base: Any) -> Tensor | None:
    """Returns the model's own multimodal RoPE positions, (3, rows, length), if it has such."""
    if (get_rope_index := getattr(base.base_model, "get_rope_index", None)) is None:
        return None
    return get_rope_index(
        **{name: batch[name] for name in inspect.signature(get_rope_index).parameters if name in batch}
    )[0].cpu()


def _packed_positions(
    micro_batch: MicroBatch, layout: Layout, grid_positions: Tensor, row_of: dict[int, int]
) -> Tensor:
    ids, row_positions = micro_batch.inputs["input_ids"][0], micro_batch.inputs["position_ids"][0]
    positions = row_positions.repeat(len(grid_positions), 1)
    for segment in layout.segments:
        slots = slice(segment.start, segment.stop)
        if (marker := int(ids[slots].min())) < 0:
            positions[:, slots] = grid_positions[:, row_of[marker], row_positions[slots]]
    return positions.unsqueeze(1)


def _merge_packed(text: ModelInputs, images: ModelInputs, vision: VisionProcessor) -> ModelInputs:
    """Leaves out the token types: the positions and the mask that a model would build from them are ours here."""
    return {name: tensor for name, tensor in vision.merge_inputs(text, images).items() if name not in TOKEN_TYPE_KEYS}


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
        micro_batch, inputs=_merge_packed(text, images, vision), layout=Layout(segments, visible_until), tokens=stop
    )
