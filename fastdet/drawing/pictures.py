"""Sheets of pictures, and picture files."""

import math
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from fastdet.data.images.decoding import Pixels
from fastdet.data.own_files import mark_as_own
from fastdet.errors import FastdetError
from fastdet.files import atomic_write

PICTURE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff")
_STRIP_ROWS = 256
_LARGE_BYTES = 64 << 20


def tile(pictures: Sequence[Pixels], columns: int = 4, gap: int = 6) -> Pixels:
    """Pictures of one size in a grid on white."""
    columns = min(columns, len(pictures))
    height, width = pictures[0].shape[:2]
    rows = math.ceil(len(pictures) / columns)
    sheet = np.full((rows * (height + gap) - gap, columns * (width + gap) - gap, 3), 255, dtype=np.uint8)
    for index, picture in enumerate(pictures):
        top, left = index // columns * (height + gap), index % columns * (width + gap)
        sheet[top : top + height, left : left + width] = picture
    return sheet


def save_picture(picture: Pixels, path: Path, *, consume: bool = False) -> None:
    """Writes an RGB picture in the format that its suffix names. `consume` saves a copy, and spoils the picture."""
    if path.suffix.lower() not in PICTURE_SUFFIXES:
        raise FastdetError(f"Cannot write {path}: a picture's name must end in {', '.join(PICTURE_SUFFIXES)}")
    bgr = picture if consume else np.empty_like(picture, order="C")
    for top in range(0, len(picture), _STRIP_ROWS):  # OpenCV copies whatever it converts in place
        bgr[top : top + _STRIP_ROWS] = cv2.cvtColor(picture[top : top + _STRIP_ROWS], cv2.COLOR_RGB2BGR)
    with atomic_write(path) as temporary:
        if not _write(bgr, temporary):
            raise FastdetError(f"Cannot write {path}: the disk is full, or the picture does not fit {path.suffix}")
        mark_as_own(temporary)


def _write(bgr: Pixels, path: Path) -> bool:
    """OpenCV's own writing holds no encoded copy, but it opens only ASCII paths on every system."""
    if bgr.nbytes > _LARGE_BYTES and str(path).isascii():
        return cv2.imwrite(str(path), bgr)
    done, encoded = cv2.imencode(path.suffix, bgr)
    return done and path.write_bytes(encoded.data) > 0
