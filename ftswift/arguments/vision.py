"""Options for vision-language models."""

from dataclasses import dataclass

from ftswift.arguments.option import Resume, option


@dataclass(frozen=True, kw_only=True)
class PixelOptions:
    """Images."""

    max_pixels: int | None = option(
        None,
        "The maximum pixels of an image; a larger one is resized. If unset: the run's, else the processor's.",
        minimum=1,
    )


@dataclass(frozen=True, kw_only=True)
class InputImageOptions:
    """Images."""

    images: tuple[str, ...] = option((), "Image files that --prompt, or a chat, is about.", aliases=["image"])


@dataclass(frozen=True, kw_only=True)
class VisionOptions:
    """Vision-language training."""

    freeze_vit: bool = option(
        True, "Freeze the vision tower; false adapts or trains it too.", resume=Resume.FIXED_BY_WEIGHTS
    )
    freeze_aligner: bool | None = option(
        None,
        "Freeze the projector; false trains it whole. If unset, it trains only in full training on data with images.",
        resume=Resume.FIXED_BY_WEIGHTS,
    )
    freeze_llm: bool = option(False, "Freeze the language model.", resume=Resume.FIXED_BY_WEIGHTS)
    tune_mm_mlp_adapter: bool = option(False, "Train the projector alone.", resume=Resume.FIXED_BY_WEIGHTS)
    pretrain_mm_mlp_adapter: str | None = option(
        None, "Start the projector from an mm_projector.bin, or its checkpoint or run, and train it further."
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
        False, "Fill each step with rows of similar length that all have images, or all have none."
    )


@dataclass(frozen=True, kw_only=True)
class ImageSettings:
    """A run's image preprocessing, which inference must repeat."""

    max_pixels: int | None = None
    use_im_start_end: bool = False
