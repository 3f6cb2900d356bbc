"""Turns a training command's vision flags into image settings, and checks them against the model."""

import logging
from dataclasses import replace
from typing import Any

from ftswift.arguments.base import Arguments
from ftswift.arguments.option import list_options
from ftswift.arguments.vision import ImageSettings, VisionOptions
from ftswift.data.dataset_splits import DatasetSplits
from ftswift.data.preprocessor import Preprocessor
from ftswift.models.source import ModelSource
from ftswift.models.vision.parts import Part, is_vision_language_model
from ftswift.storage.run_record import RunRecord
from ftswift.utils.errors import InputError
from ftswift_backends.choice import Engine

logger = logging.getLogger(__name__)

HARMLESS_ON_TEXT = {"freeze_vit": True, "freeze_aligner": True, "freeze_llm": False}


def resolve_image_settings(source: ModelSource, max_pixels: int | None, *, use_im_start_end: bool) -> ImageSettings:
    """Returns the image settings for a model. One that an earlier run made keeps that run's."""
    earlier = RunRecord.read(source.folder)
    settings = earlier.image_settings(max_pixels) if earlier else ImageSettings(max_pixels=max_pixels)
    return replace(settings, use_im_start_end=True) if use_im_start_end else settings


def frozen_parts(args: Arguments, preprocessor: Preprocessor, rows: DatasetSplits) -> set[Part]:
    """Returns the parts of a vision-language model that neither train nor get an adapter."""
    by_default = args.sft_type == "full" and preprocessor.vision is not None and _has_images(rows)
    is_frozen: dict[Part, bool] = {
        "language": args.freeze_llm or args.tune_mm_mlp_adapter,
        "aligner": not (trains_projector(args) or (args.freeze_aligner is None and by_default)),
        "tower": args.freeze_vit,
        "audio": True,
    }
    return {part for part, frozen in is_frozen.items() if frozen}


def trains_projector(args: Arguments) -> bool:
    """Tells whether a flag asks for the projector to be trained whole."""
    return args.has_projector_flag() or args.freeze_aligner is False


def configure_vision_training(
    preprocessor: Preprocessor, args: Arguments, engine: Engine, rows: DatasetSplits
) -> Preprocessor:
    """Rejects the vision flags that do not fit the model, and decides whether batches need a dummy image."""
    frozen, vision = frozen_parts(args, preprocessor, rows), preprocessor.vision
    if vision is None:
        names = [option.name for option in list_options(VisionOptions)]
        if not is_vision_language_model(preprocessor.config):
            idle = [
                name for name in names if name in args.given and getattr(args, name) is HARMLESS_ON_TEXT.get(name, ())
            ]
            args.reject_if_given([name for name in names if name not in idle], "on a model that is given no images")
            if idle:
                logger.warning("Accepted without effect: --%s (the model has no vision tower).", ", --".join(idle))
        elif not {"tower", "aligner"} <= frozen or args.use_im_start_end or args.freeze_llm:
            reason = preprocessor.encoder.why_no_images
            raise InputError(f"Only the language model can train, since this model cannot be given images: {reason}.")
        return preprocessor
    if {"language", "aligner", "tower"} <= frozen:
        raise InputError("--freeze_llm leaves nothing to train; add --freeze_aligner false or --freeze_vit false.")
    if args.freeze_vit:
        args.reject_if_given(["vit_lr"], "on a frozen vision tower (see --freeze_vit)")
    if args.quantization_bit and "aligner" not in frozen:
        raise InputError("A quantized projector cannot be trained. Drop --quantization_bit, or the projector's flags.")
    has_images = bool(rows.stream) or _has_images(rows)
    may_train = not {"tower", "aligner"} <= frozen or (
        has_images and (args.lora_modules_to_save or args.additional_trainable_parameters)
    )
    if engine.is_xla:
        if may_train or vision.images_first or _has_images(rows):
            raise InputError(f"A vision tower cannot run on {engine.name}. Use PyTorch's engines or DeepSpeed.")
        return _with_encoder(preprocessor, vision=None, why_no_images=f"a vision tower cannot run on {engine.name}")
    # A batch with both images and videos would run the tower twice, and another rank's only once.
    refusal = (
        f"a video cannot be trained on under {engine.name}; use DDP, zero1 or zero2" if engine.shards_weights else None
    )
    always_run_vision = bool(may_train or (engine.shards_weights and has_images))
    vision = replace(vision, always_run_vision=always_run_vision, videos=replace(vision.videos, refusal=refusal))
    return _with_encoder(preprocessor, vision=vision)


def _has_images(rows: DatasetSplits) -> bool:
    """Of a stream, only the first rows are known."""
    return bool(rows.all_rows.metadata("has_images").any())


def _with_encoder(preprocessor: Preprocessor, **changes: Any) -> Preprocessor:
    return replace(preprocessor, encoder=replace(preprocessor.encoder, **changes))
