"""Gives a video to a model's processor, with the frames that the processor itself would sample."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from typing import Any

import numpy as np
import PIL.Image
from jinja2 import TemplateError

from ftswift.data.images.references import ImageError
from ftswift.data.images.sizing import shrink_to
from ftswift.data.images.videos import VIDEO_ADVICE, read_frames, sample_evenly


@dataclass(frozen=True, kw_only=True)
class VideoProcessor:
    """Encodes videos for one model. Its processor is loaded only for the first video, since it needs torchvision."""

    load_processor: Callable[[], Any]
    tokenizer: Any
    max_pixels: int | None
    refusal: str | None = None
    """Why this run takes no videos, whatever the model does."""

    @property
    def why_unavailable(self) -> str | None:
        """That reason, or a missing package."""
        return self.refusal or (None if find_spec("torchvision") else f"a video needs torchvision; {VIDEO_ADVICE}")

    def encode(self, reference: str, image_token: str, image_text: str) -> dict[str, Any]:
        """Returns all of the processor's outputs for a video, in the place where an image has `image_text`."""
        from transformers.video_utils import VideoMetadata

        processor = self._processor
        video_token = str(processor.video_token)
        if self._as_rendered("video") not in (
            None,
            (self._as_rendered("image") or "").replace(image_token, video_token),
        ):
            raise ImageError(
                "this model's chat template marks a video in a way that is not supported; give its frames as images"
            )
        frames = read_frames(reference, self._sample, self._shrink)
        width, height = frames.images[0].size
        metadata = VideoMetadata(
            total_num_frames=frames.total,
            fps=frames.per_second,
            width=width,
            height=height,
            duration=frames.total / frames.per_second,
            frames_indices=frames.indices,
        )
        return dict(
            processor(
                text=[image_text.replace(image_token, video_token)],
                videos=[np.stack([np.asarray(image) for image in frames.images])],
                video_metadata=[metadata],
                do_sample_frames=False,
                add_special_tokens=False,
                return_tensors="pt",
            )
        )

    @cached_property
    def _processor(self) -> Any:
        if reason := self.why_unavailable:
            raise ImageError(reason)
        processor = self.load_processor()
        if not (getattr(processor, "video_processor", None) and getattr(processor, "video_token", None)):
            raise ImageError("this model's processor takes no videos; give the frames as images")
        return processor

    def _sample(self, total: int, per_second: float) -> Sequence[int]:
        from transformers.video_utils import VideoMetadata

        own = self._processor.video_processor
        if not own.do_sample_frames:
            return sample_evenly(total, per_second)
        if (getattr(own, "num_frames", None) or 0) > total:  # which it would refuse
            return range(total)
        return own.sample_frames(VideoMetadata(total_num_frames=total, fps=per_second, duration=total / per_second))

    def _shrink(self, frame: PIL.Image.Image, limit: float) -> PIL.Image.Image:
        return shrink_to(frame, min(limit, self.max_pixels or limit))

    def _as_rendered(self, kind: str) -> str | None:
        """Renders a question about an image or a video, or returns None if the template takes only text."""
        content = [{"type": kind}, {"type": "text", "text": "?"}]
        try:
            text = self.tokenizer.apply_chat_template([{"role": "user", "content": content}], tokenize=False)
        except (TemplateError, TypeError, ValueError):
            return None
        return None if "'type'" in text else text
