"""Reading a video's frames, from a file or from a list of images."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ftswift.data.conversation import is_video, video_source
from ftswift.data.images.references import (
    MAX_IMAGE_PIXELS,
    PAST_PIXEL_LIMIT,
    ImageError,
    file_stamp,
    open_image,
)
from ftswift.utils.errors import one_line

if TYPE_CHECKING:
    from PIL.Image import Image

FRAMES_PER_SECOND, MAX_FRAMES = 2.0, 64
"""The rate of a list of frames, and the sampling of a file for a processor that has no rule of its own."""
MAX_VIDEO_PIXELS = 4 * MAX_IMAGE_PIXELS
"""The frames that are taken are shrunk to this many in all, before the processor sizes them."""
# Not all that FFmpeg knows: a playlist would open other files and web addresses.
CONTAINERS = "mov,matroska,avi,gif,mpegts,mpeg,flv,ogg"
VIDEO_ADVICE = "run: pip install torchvision av  (ftswift's extra 'vision')"

Sampler = Callable[[int, float], Sequence[int]]
"""From a video's number of frames and their rate to the indices of those to take."""


class Frames(NamedTuple):
    """The frames that were taken from a video, with their places in it."""

    images: list["Image"]
    indices: list[int]
    total: int
    per_second: float


def read_frames(reference: str, sample: Sampler, shrink: Callable[["Image", float], "Image"]) -> Frames:
    """Decodes a video's sampled frames, or all of a list. `shrink` brings a frame within a number of pixels."""
    if not isinstance(source := video_source(reference), str):
        images = [shrink(open_image(frame), MAX_VIDEO_PIXELS / len(source)) for frame in source]
        images = [image.resize(images[0].size) for image in images]
        return Frames(images, list(range(len(images))), len(images), FRAMES_PER_SECOND)
    with _open(source) as (container, stream):
        total = sum(packet.size > 0 and not packet.is_discard for packet in container.demux(stream))
        per_second = float(stream.average_rate or stream.guessed_rate or FRAMES_PER_SECOND)
    indices = [int(index) for index in sample(total, per_second)] if total else []
    with _open(source) as (container, stream):
        taken = {
            index: shrink(frame.to_image().rotate(frame.rotation, expand=True), MAX_VIDEO_PIXELS / len(indices))
            for index, frame in enumerate(container.decode(stream))
            if index in indices
        }
    if not (indices := [index for index in indices if index in taken]):
        raise ImageError(f"the video {source} has no frames; replace it")
    return Frames([taken[index] for index in indices], indices, total, per_second)


def sample_evenly(total: int, per_second: float) -> list[int]:
    """Picks about `FRAMES_PER_SECOND`, and at most `MAX_FRAMES`, from the first frame to the last."""
    count = min(max(round(total / per_second * FRAMES_PER_SECOND), 2), MAX_FRAMES, total)
    return [round(place * (total - 1) / max(count - 1, 1)) for place in range(count)]


def first_frame(reference: str) -> "Image":
    """Decodes an image, or a video's first frame. Of a list of frames, it checks them all."""
    if not is_video(reference):
        return open_image(reference)
    if not isinstance(source := video_source(reference), str):
        for frame in source[1:]:
            open_image(frame)
        return open_image(source[0])
    with _open(source) as (container, stream):
        for decoded in container.decode(stream):
            return decoded.to_image()
    raise ImageError(f"the video {source} has no frames; replace it")


@contextmanager
def _open(path: str) -> Iterator[tuple[Any, Any]]:
    if file_stamp(path) is None:
        raise ImageError(f"the video {path[:300]} is missing; check the path (a row's starts at its file's folder)")
    if find_spec("av") is None:
        raise ImageError(f"reading the video {path} needs PyAV; {VIDEO_ADVICE}")
    import av

    try:
        with (
            Path(path).open("rb") as file,
            av.open(file, "r", container_options={"format_whitelist": CONTAINERS}) as container,
        ):
            if not container.streams.video:
                raise ImageError(f"{path} holds no video; replace it")
            stream = container.streams.video[0]
            if stream.width * stream.height > MAX_IMAGE_PIXELS:
                raise ImageError(f"the video {path} is {stream.width:,} x {stream.height:,}, {PAST_PIXEL_LIMIT}")
            yield container, stream
    except (av.FFmpegError, OSError) as error:
        reason = error.strerror or one_line(error, 120)
        raise ImageError(f"the video {path} cannot be read ({reason}); give an MP4, WebM or AVI file") from error
