"""Labelled boxes on RGB images, and sheets of such images."""

import colorsys
import math
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastdet.data.own_files import mark_as_own
from fastdet.errors import FastdetError
from fastdet.files import atomic_write

Pixels = NDArray[np.uint8]

PICTURE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff")
_FONT = cv2.FONT_HERSHEY_SIMPLEX
# Steps of the golden ratio around the hue circle keep any number of classes apart.
_HUE_STEP = (math.sqrt(5) - 1) / 2


def class_colour(label: int) -> tuple[int, int, int]:
    """A class's RGB colour, the same in every picture, and light enough for black text."""
    red, green, blue = colorsys.hsv_to_rgb((0.3 + label * _HUE_STEP) % 1, (0.7, 0.55, 0.4)[label // 5 % 3], 1.0)
    return round(255 * red), round(255 * green), round(255 * blue)


def draw_boxes(
    image: Pixels, boxes: ArrayLike, labels: ArrayLike, classes: Sequence[str], scores: ArrayLike | None = None
) -> Pixels:
    """A copy of the RGB `image` with `boxes` (pixel corners) and their class names. Earlier boxes lie on top."""
    picture = np.array(image, order="C")
    corners = np.rint(np.asarray(boxes)).astype(int).reshape(-1, 4).tolist()
    colours = [class_colour(label) for label in np.asarray(labels).tolist()]
    captions = [classes[label] for label in np.asarray(labels).tolist()]
    if scores is not None:
        captions = [f"{name} {score:.2f}" for name, score in zip(captions, np.asarray(scores).tolist(), strict=True)]

    zoom = max(1.0, math.sqrt(picture.shape[0] * picture.shape[1]) / 600)
    back_to_front = list(zip(corners, colours, captions, strict=True))[::-1]
    for (x1, y1, x2, y2), colour, _ in back_to_front:
        cv2.rectangle(picture, (x1, y1), (max(x1, x2 - 1), max(y1, y2 - 1)), colour, round(2 * zoom))
    for (x1, y1, _, _), colour, caption in back_to_front:
        _draw_caption(picture, caption, x1, y1, colour, zoom)
    return picture


def _draw_caption(picture: Pixels, text: str, x: int, y: int, colour: tuple[int, int, int], zoom: float) -> None:
    """Above the corner `x, y`, or moved as far as it takes to stay in the picture."""
    scale, weight, margin = 0.45 * zoom, round(zoom), round(2 * zoom)
    (width, height), descent = cv2.getTextSize(text, _FONT, scale, weight)
    width, height = width + 2 * margin, height + descent + margin
    left, top = max(0, min(x - margin // 2, picture.shape[1] - width)), max(0, y - height)
    cv2.rectangle(picture, (left, top), (left + width, top + height), colour, cv2.FILLED)
    cv2.putText(picture, text, (left + margin, top + height - descent), _FONT, scale, (0, 0, 0), weight, cv2.LINE_AA)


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


def save_picture(picture: Pixels, path: Path) -> None:
    """Writes an RGB picture in the format that its suffix names."""
    if path.suffix.lower() not in PICTURE_SUFFIXES:
        raise FastdetError(f"Cannot write {path}: a picture's name must end in {', '.join(PICTURE_SUFFIXES)}")
    done, encoded = cv2.imencode(path.suffix, cv2.cvtColor(picture, cv2.COLOR_RGB2BGR))
    if not done:
        raise FastdetError(f"Cannot write {path}: the picture does not fit the {path.suffix} format")
    with atomic_write(path) as temporary:
        temporary.write_bytes(encoded.tobytes())
        mark_as_own(temporary)
