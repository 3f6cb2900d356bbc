"""Turns a training command's vision flags into image settings, and checks them against the model."""

from dataclasses import replace

from ftswift.arguments.base import Arguments
from ftswift.arguments.option import list_options
from ftswift.arguments.vision import ImageSettings, VisionOptions
from ftswift.data.preprocessor import Preprocessor
from ftswift.models.source import ModelSource
from ftswift.storage.run_record import RunRecord
from ftswift.utils.errors import InputError
from ftswift_backends.choice import Engine


def resolve_image_settings(source: ModelSource, max_pixels: int | None, *, use_im_start_end: bool) -> ImageSettings:
    """Returns the image settings for a model. One that an earlier run made keeps that run's."""
    earlier = RunRecord.read(source.folder)
    settings = earlier.image_settings(max_pixels) if earlier else ImageSettings(max_pixels=max_pixels)
    return replace(settings, use_im_start_end=True) if use_im_start_end else settings


def trains_projector(args: Arguments) -> bool:
    """Tells whether the projector is fully trained, beside a LoRA adapter or in place of one."""
    return bool(args.tune_mm_mlp_adapter or args.pretrain_mm_mlp_adapter or args.mm_projector_lr is not None)


def configure_vision_training(preprocessor: Preprocessor, args: Arguments, engine: Engine) -> Preprocessor:
    """Rejects the vision flags that do not fit the model, and decides whether batches need a dummy image."""
    if preprocessor.vision is None:
        args.reject_if_given(
            [option.name for option in list_options(VisionOptions)], "on a model that is given no images"
        )
        return preprocessor
    if engine.is_xla:
        raise InputError(f"A vision-language model cannot train on {engine.name}. Use PyTorch's engines or DeepSpeed.")
    if args.freeze_vit:
        args.reject_if_given(["vit_lr"], "on a frozen vision tower (see --freeze_vit)")
    if args.quantization_bit and trains_projector(args):
        raise InputError("A quantized projector cannot be trained. Drop --quantization_bit, or the projector's flags.")
    may_train = args.sft_type == "full" or args.lora_modules_to_save or trains_projector(args) or not args.freeze_vit
    vision = replace(preprocessor.vision, always_run_vision=bool(may_train or engine.shards_weights))
    return replace(preprocessor, encoder=replace(preprocessor.encoder, vision=vision))
