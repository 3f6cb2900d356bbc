"""How an `sft` run shows its images to the model, from its flags."""

from dataclasses import replace

from ftswift.arguments.base import Arguments
from ftswift.arguments.commands import SftArguments
from ftswift.arguments.option import list_options
from ftswift.arguments.vision import ImageSettings, VisionOptions
from ftswift.data.preprocessor import Preprocessor
from ftswift.models.source import ModelSource
from ftswift.models.vision.parts import trains_projector
from ftswift.storage.run_record import RunRecord
from ftswift.utils.errors import InputError
from ftswift_backends.choice import Engine


def image_settings(args: Arguments, source: ModelSource) -> ImageSettings:
    """A model that an earlier run made goes on as that run showed its images."""
    earlier = RunRecord.read(source.folder)
    settings = earlier.image_settings(args.max_pixels) if earlier else ImageSettings(max_pixels=args.max_pixels)
    return (
        replace(settings, use_im_start_end=True)
        if isinstance(args, SftArguments) and args.use_im_start_end
        else settings
    )


def for_training(text: Preprocessor, args: Arguments, engine: Engine) -> Preprocessor:
    """Refuses the flags that do not fit the model."""
    if text.vision is None:
        args.reject_if_given([each.name for each in list_options(VisionOptions)], "on a model that is given no images")
        return text
    if engine.is_xla:
        raise InputError(f"A vision-language model cannot train on {engine.name}. Use PyTorch's engines or DeepSpeed.")
    if args.freeze_vit:
        args.reject_if_given(["vit_lr"], "on a frozen vision tower (see --freeze_vit)")
    if args.quantization_bit and trains_projector(args):
        raise InputError("--quantization_bit rounds the projector too, so that it cannot train. Leave one of them out.")
    may_train = args.sft_type == "full" or args.lora_modules_to_save or trains_projector(args) or not args.freeze_vit
    vision = replace(text.vision, always_run_vision=bool(may_train or engine.shards_weights))
    return replace(text, encoder=replace(text.encoder, vision=vision))
