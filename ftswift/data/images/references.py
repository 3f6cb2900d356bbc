"""Refers to an image by an absolute path or a `data:` URL, and reads its pixels only when they are needed."""

import base64
import io
import os
import re
import struct
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, cast

import xxhash

from ftswift.data.bad_rows import BadRowError
from ftswift.data.conversation import stored_parts
from ftswift.data.formats.values import quoted
from ftswift.utils.errors import InputError, one_line

if TYPE_CHECKING:
    from PIL.Image import Image

DATA_URL_PREFIX = "data:"
# Not all that Pillow knows: for some it would start another program.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "PPM")
BARE_BASE64 = re.compile(r"(iVBORw0KGgo|/9j/|R0lGOD|UklGR|Qk|SUkq|TU0A)[A-Za-z0-9+/\s]{40,}={0,2}\s*")
ORIENTATION_TAG, QUARTER_TURNS = 0x0112, (5, 6, 7, 8)
TIFF_SIZE_TAGS = (0x0100, 0x0101)
MAX_IMAGE_PIXELS = 8192 * 8192
"""Enough for a 64-megapixel photograph. Decoding takes up to 12 bytes a pixel, in each worker."""
PAST_PIXEL_LIMIT = f"past the limit of {MAX_IMAGE_PIXELS:,} pixels (8,192 x 8,192); scale it down"


class ImageError(InputError):
    """An image cannot be read. The message is a clause, for a caller that knows the row."""


def to_image_reference(value: Any, folder: Path) -> str:
    """Returns the reference for an image, however a row gives it. Relative paths start at `folder`."""
    if isinstance(value, Mapping):
        value = next((value[key] for key in ("bytes", "path", "url") if value.get(key)), None)
    if hasattr(value, "getbands"):
        if value.width * value.height > MAX_IMAGE_PIXELS:
            raise BadRowError(f"an image is {value.width:,} x {value.height:,}, {PAST_PIXEL_LIMIT}")
        _upright_rgb(value.copy()).save(encoded := io.BytesIO(), "PNG")
        value = encoded.getvalue()
    if isinstance(value, bytes):
        return f"{DATA_URL_PREFIX};base64,{base64.b64encode(value).decode()}"
    if not isinstance(value, str | os.PathLike) or not (text := os.fspath(value).strip()):
        raise BadRowError("an image is neither a path nor base64; give one of those")
    if text.startswith(DATA_URL_PREFIX):
        return text
    if BARE_BASE64.fullmatch(text):
        return f"{DATA_URL_PREFIX};base64,{text}"
    if re.match(r"\w+://", text := text.removeprefix("file://")):
        raise BadRowError(f"the image {quoted(text)} is a URL, and none is fetched; download it and give its path")
    return str(folder / os.path.expanduser(text))  # noqa: PTH111 - pathlib's raises for an unknown user


def open_image(reference: str) -> "Image":
    """Decodes an image as upright RGB, with white for transparency."""
    with _open(reference) as image:
        return _upright_rgb(image)


def upright_size(reference: str) -> tuple[int, int]:
    """Returns an image's (width, height) after EXIF rotation, without decoding its pixels."""
    with _open(reference) as image:
        is_rotated = image.getexif().get(ORIENTATION_TAG) in QUARTER_TURNS
        # A TIFF's `size` is already turned from Pillow 11 on, so its own tags are read.
        width, height = (image.getexif()[tag] for tag in TIFF_SIZE_TAGS) if image.format == "TIFF" else image.size
        return (height, width) if is_rotated else (width, height)


def content_hash(reference: str) -> str:
    """Hashes an image's or a video's bytes."""
    hashed = xxhash.xxh3_64()
    for part in stored_parts(reference):
        with _open_bytes(part) as file:
            while block := file.read(2**20):
                hashed.update(block)
    return hashed.hexdigest()


def file_stamp(reference: str) -> tuple[int, int, int] | None:
    """Returns an image file's size, modification time and mode, or None if the reference is not a file."""
    if reference.startswith(DATA_URL_PREFIX) or not os.path.isfile(reference):  # noqa: PTH113 - pathlib's raises on a long name
        return None
    status = Path(reference).stat()
    return status.st_size, status.st_mtime_ns, status.st_mode


def _open_bytes(reference: str) -> IO[bytes]:
    if not reference.startswith(DATA_URL_PREFIX) and file_stamp(reference) is None:
        raise ImageError(f"{_describe(reference)} is missing; check the path (a row's starts at its file's folder)")
    try:
        if reference.startswith(DATA_URL_PREFIX):
            return io.BytesIO(base64.b64decode(reference.partition(",")[2]))
        return Path(reference).open("rb")
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else "its base64 is not valid"
        raise ImageError(f"{_describe(reference)} cannot be read ({reason}); replace it") from error


@contextmanager
def _open(reference: str) -> Iterator["Image"]:
    from PIL import Image, UnidentifiedImageError  # rows of text need neither

    try:
        with _open_bytes(reference) as file:
            with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):  # ours is lower
                image = Image.open(file, formats=FORMATS)
            if image.width * image.height > MAX_IMAGE_PIXELS:  # only the header has been read
                raise ImageError(f"{_describe(reference)} is {image.width:,} x {image.height:,}, {PAST_PIXEL_LIMIT}")
            yield image
    except ImageError:
        raise
    except Image.DecompressionBombError as error:
        raise ImageError(f"{_describe(reference)} is {PAST_PIXEL_LIMIT}") from error
    except UnidentifiedImageError as error:
        raise ImageError(f"{_describe(reference)} is broken, or none of {', '.join(FORMATS)}; replace it") from error
    except (OSError, ValueError, SyntaxError, EOFError, struct.error) as error:
        raise ImageError(f"{_describe(reference)} is broken ({one_line(error, 120)}); replace it") from error


def _upright_rgb(image: "Image") -> "Image":
    """Works in place where it can, since each copy takes 4 bytes a pixel."""
    from PIL import Image, ImageOps

    image.load()
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I"):  # 16 bits, which a plain conversion would clip to white
        image = image.convert("I").point(lambda value: value / 257)
    elif image.mode == "F":
        low, high = cast(tuple[float, float], image.getextrema())
        if low < 0 or high > 1:
            raise ValueError("its values are floating-point, and not all between 0 and 1")
        image = image.point(lambda value: value * 255)
    if image.has_transparency_data:
        layer = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.new("RGB", layer.size, "white")
        image.paste(layer, mask=layer)
    return image if image.mode == "RGB" else image.convert("RGB")


def _describe(reference: str) -> str:
    return "an image in base64" if reference.startswith(DATA_URL_PREFIX) else f"the image {reference[:300]}"
