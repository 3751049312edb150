"""Decoding and resizing images: one policy for training, evaluation and prediction."""

import io
import os
import warnings
from typing import BinaryIO, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from fastdet.data.files import read_bytes
from fastdet.data.problems import DatasetError

Pixels = NDArray[np.uint8]

MAX_IMAGE_PIXELS = 150_000_000
MAX_IMAGE_BYTES = 1 << 30


class ImageHeader(NamedTuple):
    width: int
    height: int
    orientation: int


def _parse_header(file: BinaryIO, path: str) -> ImageHeader:
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(file) as image:
            orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
            width, height = image.size
    except (OSError, UnidentifiedImageError) as error:
        raise DatasetError.in_file(path, "is not a readable image") from error
    orientation = orientation if orientation in range(1, 9) else 1
    return ImageHeader(height, width, orientation) if orientation > 4 else ImageHeader(width, height, orientation)


def read_header(path: str) -> ImageHeader:
    return _parse_header(io.BytesIO(read_bytes(path, MAX_IMAGE_BYTES)), path)


def read_image(path: str | os.PathLike[str]) -> Pixels:
    """The upright image as uint8 RGB `[H, W, 3]`."""
    file = os.fspath(path)
    image = cv2.imdecode(np.frombuffer(read_bytes(file, MAX_IMAGE_BYTES), np.uint8), cv2.IMREAD_COLOR_RGB)
    if image is None:
        raise DatasetError.in_file(file, "is not a readable image")
    return image


def resize_image(image: Pixels, size: int | tuple[int, int]) -> Pixels:
    """Stretch to a square of side `size`, or to `(width, height)`, without aliasing."""
    width, height = (size, size) if isinstance(size, int) else size
    return cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA)
