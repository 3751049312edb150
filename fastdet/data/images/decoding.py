"""Decoding and resizing images: one policy for training, evaluation and prediction.

An image is what a viewer shows: upright by its EXIF tag, 8-bit RGB, transparent parts on white. Pillow reads headers
and the rarer formats; OpenCV decodes ordinary JPEG, straight into an array.
"""

import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO, NamedTuple

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from fastdet.data.files import open_within
from fastdet.data.problems import DatasetError

Pixels = NDArray[np.uint8]

MAX_IMAGE_PIXELS = 1 << 27
MAX_IMAGE_BYTES = 1 << 30

# Formats are recognised by content, so they are listed: some of Pillow's others start external programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")
_END_MARKS = {"JPEG": b"\xff\xd9", "MPO": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}
_PILLOW_ERRORS = (OSError, SyntaxError, ValueError, EOFError, TypeError, LookupError, RuntimeError, struct.error)


class Orientation(NamedTuple):
    """The steps from stored pixels to the upright image, in this order."""

    transpose: bool = False
    flip_x: bool = False
    flip_y: bool = False


_EXIF_ORIENTATIONS = {
    2: Orientation(flip_x=True),
    3: Orientation(flip_x=True, flip_y=True),
    4: Orientation(flip_y=True),
    5: Orientation(transpose=True),
    6: Orientation(transpose=True, flip_x=True),
    7: Orientation(transpose=True, flip_x=True, flip_y=True),
    8: Orientation(transpose=True, flip_y=True),
}


class ImageHeader(NamedTuple):
    width: int  # of the upright image
    height: int
    orientation: Orientation


def read_image(path: str | os.PathLike[str]) -> Pixels:
    """The upright image as uint8 RGB `[H, W, 3]`. Raises `DatasetError` if it is broken or too large."""
    with _open_image(os.fspath(path)) as (file, image):
        orientation = _orientation(image)
        pixels = _decode(file, image, cv2.IMREAD_COLOR_RGB)
    if orientation.transpose:
        pixels = np.asarray(cv2.transpose(pixels))
    if orientation.flip_x:
        pixels = np.asarray(cv2.flip(pixels, 1))
    if orientation.flip_y:
        pixels = np.asarray(cv2.flip(pixels, 0))
    return pixels


def inspect_image(path: str, *, decode: bool) -> ImageHeader:
    """An image's header. Its pixels are tried too if asked, or if the file does not end as its format should."""
    with _open_image(path) as (file, image):
        orientation = _orientation(image)
        width, height = image.size[::-1] if orientation.transpose else image.size
        end_mark = _END_MARKS.get(image.format or "", b"")
        file.seek(-len(end_mark), os.SEEK_END)
        if decode or file.read() != end_mark:
            _decode(file, image, cv2.IMREAD_REDUCED_GRAYSCALE_8)  # Reads all of a JPEG, for less.
    return ImageHeader(width, height, orientation)


def resize_image(image: Pixels, size: int | tuple[int, int]) -> Pixels:
    """Stretch uint8 `[H, W, 3]` to a square of side `size`, or to `(width, height)`.

    The filter is bilinear and widens as the image shrinks, like Pillow's, so a large photo does not alias.
    """
    width, height = size if isinstance(size, tuple) else (size, size)
    if width >= image.shape[1] and height >= image.shape[0]:
        return np.asarray(cv2.resize(image, (width, height), interpolation=cv2.INTER_LINEAR))
    # OpenCV's only filter that does not alias, INTER_AREA, takes several times as long as this one.
    batch = torch.from_numpy(np.require(image, requirements=("C", "W")).reshape(1, *image.shape).transpose(0, 3, 1, 2))
    resized = torch.nn.functional.interpolate(batch, (height, width), mode="bilinear", antialias=True)
    return np.ascontiguousarray(resized.numpy()[0].transpose(1, 2, 0))


@contextmanager
def _open_image(path: str) -> Iterator[tuple[BinaryIO, Image.Image]]:
    too_large = f"has more than the limit of {MAX_IMAGE_PIXELS:,} pixels"
    with open_within(path, MAX_IMAGE_BYTES) as file:
        try:
            image = Image.open(file, formats=_FORMATS)
            if image.width * image.height > MAX_IMAGE_PIXELS:
                raise DatasetError.in_file(path, too_large)
            if image.mode == "F":
                raise DatasetError.in_file(path, "has floating-point pixels; save it with 8 or 16 bits")
            yield file, image
        except Image.DecompressionBombError as error:
            raise DatasetError.in_file(path, too_large) from error
        except UnidentifiedImageError as error:
            raise DatasetError.in_file(path, "is not a readable image") from error
        except _PILLOW_ERRORS as error:
            raise DatasetError.in_file(path, f"is not a readable image: {error}") from error


def _orientation(image: Image.Image) -> Orientation:
    # Not `getexif`, which decodes a whole PNG. A TIFF has no such block, and Pillow turns it by itself.
    if block := image.info.get("exif"):
        with suppress(*_PILLOW_ERRORS):  # Viewers pass over a damaged block too.
            exif = Image.Exif()
            exif.load(block)
            return _EXIF_ORIENTATIONS[exif[ExifTags.Base.Orientation]]
    return Orientation()


def _decode(file: BinaryIO, image: Image.Image, jpeg_flags: int) -> Pixels:
    if image.format in ("JPEG", "MPO") and image.mode != "CMYK":
        file.seek(0)
        flags = jpeg_flags | cv2.IMREAD_IGNORE_ORIENTATION
        if (pixels := cv2.imdecode(np.frombuffer(file.read(), np.uint8), flags)) is not None:
            return np.asarray(pixels)
        # OpenCV gives no cause; Pillow does, and accepts a file that lacks only its end mark.
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image).clip(0, 0xFFFF) >> 8).astype(np.uint8))
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))
