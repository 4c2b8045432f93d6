"""The one image loader, for training and for prediction. docs/data.md states its rules."""

import contextlib
import functools
import io
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pi_heif
from PIL import ExifTags, Image, ImageFile, ImageOps, JpegImagePlugin, UnidentifiedImageError

from cigt_tf.data.images.pixel_range import PixelStatistics, convert_to_8_bits
from cigt_tf.errors import CigtError, translate_read_errors
from cigt_tf.metadata.description import Preprocessing

MAX_JPEG_PIXELS = 250_000_000  # the largest phone cameras have 200 million
MAX_PIXELS = 80_000_000  # other formats are decoded at full size
# A JPEG is decoded at a fraction of its size, but no smaller than this many times the target.
DRAFT_MARGIN = 3

# EPS runs Ghostscript on the file. Pillow only identifies the others, and cannot decode them.
_EXCLUDED_FORMATS = {"EPS", "BUFR", "GRIB", "HDF5", "MPEG", "WMF"}
_READ_BYTES = 2**22  # each read reacquires the GIL, which stalls the other decoding threads

_pixel_limit_lock = threading.Lock()
pi_heif.register_heif_opener()


class NotAnImageError(CigtError):
    """Neither the content of the file nor its extension is that of an image."""


class DecodedImage(NamedTuple):
    image: Image.Image  # upright, in 8-bit RGB or grayscale
    statistics: PixelStatistics
    page_count: int  # of the file; `image` is the first page


@functools.cache
def get_image_suffixes() -> dict[str, str]:
    """Return the Pillow format of each extension that can be read."""
    formats = Image.registered_extensions()
    return {s: name for s, name in formats.items() if name in Image.OPEN.keys() - _EXCLUDED_FORMATS}


def has_image_suffix(path: Path) -> bool:
    return path.suffix.lower() in get_image_suffixes()


def decode_image(path: Path, preprocessing: Preprocessing) -> DecodedImage:
    with _open_image(path) as image:
        page_count = getattr(image, "n_frames", 1) if image.format != "PSD" else 1  # its layers
        size = DRAFT_MARGIN * max(preprocessing.height, preprocessing.width)
        image.draft(None, (size, size))
        image.decodermaxblock = _READ_BYTES
        image.load()
        _rotate_upright(image)
        return DecodedImage(*convert_to_8_bits(image, preprocessing), page_count)


def read_upright_size(path: Path) -> tuple[int, int]:
    """Return the height and the width."""
    with _open_image(path) as image:
        image.load()
        _rotate_upright(image)
        return image.height, image.width


def fit_image(
    image: Image.Image, preprocessing: Preprocessing, antialias: bool = True
) -> np.ndarray:
    """Resize an RGB or grayscale `image` to `preprocessing.shape`.

    `ImageOps.fit` and `ImageOps.pad` round differently from the serving graph.
    """
    height, width, channels = preprocessing.shape
    size = (width, height)
    if preprocessing.resize == "crop":
        crop_width, crop_height = _fit_size(size, image.size)
        left, top = (image.width - crop_width) // 2, (image.height - crop_height) // 2
        image = image.crop((left, top, left + crop_width, top + crop_height))
    content_size = _fit_size(image.size, size) if preprocessing.resize == "pad" else size
    resampling = Image.Resampling.BILINEAR if antialias else Image.Resampling.NEAREST
    canvas = Image.new("RGB" if channels == 3 else "L", size)
    corner = ((width - content_size[0]) // 2, (height - content_size[1]) // 2)
    canvas.paste(image.resize(content_size, resampling), corner)
    return np.asarray(canvas).reshape(height, width, channels)


def fit_array(
    image: np.ndarray, preprocessing: Preprocessing, antialias: bool = True
) -> np.ndarray:
    pixels = image[..., 0] if image.shape[-1] == 1 else image
    return fit_image(Image.fromarray(pixels), preprocessing, antialias)


def _fit_size(aspect: tuple[int, int], bounds: tuple[int, int]) -> tuple[int, int]:
    """Return the largest size with the ratio of `aspect` within `bounds`, rounded down."""
    width = min(bounds[0], bounds[1] * aspect[0] // aspect[1])
    height = min(bounds[1], bounds[0] * aspect[1] // aspect[0])
    return max(width, 1), max(height, 1)


def _rotate_upright(image: Image.Image) -> None:
    """Pillow rewrites the remaining tags, and fails on a malformed one, so they are dropped."""
    try:
        exif = image.getexif()
    except SyntaxError, ValueError:  # the block has no valid header
        return
    for tag in exif.keys() - {ExifTags.Base.Orientation}:
        del exif[tag]
    ImageOps.exif_transpose(image, in_place=True)


@contextlib.contextmanager
def _open_image(path: Path) -> Iterator[ImageFile.ImageFile]:
    with translate_read_errors(path, "an image"), path.open("rb") as stream:
        is_jpeg = stream.peek(3).startswith(b"\xff\xd8\xff")
        max_pixels = MAX_JPEG_PIXELS if is_jpeg else MAX_PIXELS
        try:
            image = _open_jpeg(stream) if is_jpeg else _open_other_format(stream, path)
            if image.width * image.height > max_pixels:
                raise Image.DecompressionBombError
        except Image.DecompressionBombError:
            raise CigtError(f"{path} has more than {max_pixels:,} pixels. Downscale it.") from None
        yield image


def _open_jpeg(stream: io.BufferedReader) -> ImageFile.ImageFile:
    """Pillow's process-wide limit is below a phone camera's size, so lift it for the header."""
    with _pixel_limit_lock:
        limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MAX_JPEG_PIXELS
        try:
            return JpegImagePlugin.JpegImageFile(stream)
        finally:
            Image.MAX_IMAGE_PIXELS = limit


def _open_other_format(stream: io.BufferedReader, path: Path) -> ImageFile.ImageFile:
    Image.init()
    try:
        return Image.open(stream, formats=[n for n in Image.ID if n not in _EXCLUDED_FORMATS])
    except UnidentifiedImageError:
        error_type = CigtError if has_image_suffix(path) else NotAnImageError
        raise error_type(f"{path} is not in a known image format.") from None
