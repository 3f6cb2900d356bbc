"""Options for vision-language models."""

from dataclasses import dataclass

from ftswift.arguments.option import Resume, option


@dataclass(frozen=True, kw_only=True)
class PixelOptions:
    """Images."""

    max_pixels: int | None = option(
        None, "The most pixels of an image that the model sees. If unset: the run's, else the processor's.", minimum=1
    )


@dataclass(frozen=True, kw_only=True)
class InputImageOptions:
    """Images."""

    images: tuple[str, ...] = option((), "Image files that --prompt, or a chat, is about.", aliases=["image"])


@dataclass(frozen=True, kw_only=True)
class VisionOptions:
    """Vision-language training."""

    freeze_vit: bool = option(
        True, "Keep the vision tower as it is; false adapts or trains it too.", resume=Resume.FIXED_BY_WEIGHTS
    )
    tune_mm_mlp_adapter: bool = option(False, "Train the projector alone.", resume=Resume.FIXED_BY_WEIGHTS)
    pretrain_mm_mlp_adapter: str | None = option(
        None, "Start the projector from an mm_projector.bin, or its checkpoint or run, and train it on."
    )
    use_im_start_end: bool = option(
        False,
        "Put two new tokens around each image, and train their embeddings.",
        aliases=["mm_use_im_start_end"],
        resume=Resume.FIXED_BY_WEIGHTS,
    )


@dataclass(frozen=True, kw_only=True)
class ModalityGroupOptions:
    """Batches."""

    group_by_modality_length: bool = option(
        False, "Make each step of rows with images, or of rows without, and of similar length."
    )


@dataclass(frozen=True, kw_only=True)
class ImageSettings:
    """How a run showed its images. Answers must be made the same way."""

    max_pixels: int | None = None
    use_im_start_end: bool = False
