"""Boxes in their classes' colours, with captions."""

import colorsys
import math
import sys
from collections.abc import Sequence
from functools import cache, lru_cache

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastdet.data.class_names import tidy
from fastdet.data.images.decoding import Pixels
from fastdet.drawing.placement import place_captions
from fastdet.drawing.text import fonts_for, render
from fastdet.wording import shortened

Colour = tuple[int, int, int]

# Steps of the golden ratio around the hue circle keep any number of classes apart.
_HUE_STEP = (math.sqrt(5) - 1) / 2
_LONGEST_NAME = 32
# Lines and letters have these sizes in pixels, and grow with the picture only as far as its objects grow too.
_LINE, _LETTERS = 2, 12
_USUAL_PICTURE_SIDE, _USUAL_OBJECT_SIDE, _SIDE_PER_LINE = 600, 60, 20


def class_colour(label: int) -> Colour:
    """A class's RGB colour, the same in every picture, and light enough for black text."""
    red, green, blue = colorsys.hsv_to_rgb((0.3 + label * _HUE_STEP) % 1, (0.7, 0.55, 0.4)[label // 5 % 3], 1.0)
    return round(255 * red), round(255 * green), round(255 * blue)


def draw_boxes(
    image: Pixels,
    boxes: ArrayLike,
    labels: ArrayLike,
    classes: Sequence[str],
    scores: ArrayLike | None = None,
    *,
    captions: bool = True,
) -> Pixels:
    """A copy of the RGB `image` with `boxes` (pixel corners), and their class names where those hide no object.

    Earlier boxes lie on top, and are the first to get a caption.
    """
    names = [classes[label] for label in np.asarray(labels).tolist()] if captions else None
    return draw_in_place(np.array(image, order="C"), boxes, labels, names, scores)


def draw_in_place(
    picture: Pixels, boxes: ArrayLike, labels: ArrayLike, names: Sequence[str] | None, scores: ArrayLike | None
) -> Pixels:
    """As `draw_boxes`, on the picture itself, with a name for each box or no captions."""
    corners, groups = np.rint(np.asarray(boxes)).astype(np.float32).reshape(-1, 4), np.asarray(labels, dtype=np.int64)
    if not len(corners):
        return picture
    height, width = picture.shape[:2]
    sides = np.sqrt(np.abs(corners[:, 2:] - corners[:, :2]).prod(axis=1))
    picture_zoom = max(1.0, math.sqrt(height * width) / _USUAL_PICTURE_SIDE)
    zoom = min(max(float(np.median(sides)) / _USUAL_OBJECT_SIDE, 1), picture_zoom)
    lines = np.clip(sides / _SIDE_PER_LINE, 1, round(_LINE * zoom)).astype(int).tolist()
    for box, label, line in reversed(list(zip(corners.astype(int).tolist(), groups.tolist(), lines, strict=True))):
        _draw_outline(picture, box, class_colour(label), line)
    if names is None:
        return picture

    size = round(_LETTERS * zoom)
    endings = [""] * len(names) if scores is None else [f"{score:.2f}" for score in np.asarray(scores).tolist()]
    inks = [_caption(*parts, size) for parts in zip(names, groups.tolist(), endings, strict=True)]
    places = place_captions(corners, groups, [(ink.shape[1], ink.shape[0]) for ink in inks], (width, height))
    for index, (x, y) in places.items():
        ink = inks[index][: height - y, : width - x]
        picture[y : y + ink.shape[0], x : x + ink.shape[1]] = _shades(int(groups[index])).take(ink, axis=0)
    return picture


def _draw_outline(picture: Pixels, box: list[int], colour: Colour, line: int) -> None:
    """Half inside the box and half outside. OpenCV's own thick lines are round, and up to a pixel wider than asked."""
    outside = line // 2
    x1, y1 = box[0] - outside, box[1] - outside
    x2, y2 = max(box[0], box[2] - 1) + outside, max(box[1], box[3] - 1) + outside
    for step in range(line):
        cv2.rectangle(picture, (x1 + step, y1 + step), (x2 - step, y2 - step), colour)


@lru_cache(maxsize=512)
def _caption(name: str, label: int, score: str, size: int) -> NDArray[np.uint8]:
    text, fonts = _drawable(name, label)
    ink = render(f"{text} {score}".strip(), fonts, size)
    spare, margin = max(round(1.25 * size) - len(ink), 0), size // 6
    return np.pad(ink, ((spare - spare // 2, spare // 2), (margin, margin)))


@cache
def _shades(label: int) -> Pixels:
    """For each amount of ink, from the class's colour to black."""
    return np.rint(np.linspace(class_colour(label), 0, 256)).astype(np.uint8)


def _drawable(name: str, label: int) -> tuple[str, tuple[str, ...]]:
    text = shortened(tidy(name), _LONGEST_NAME)
    if text and (fonts := fonts_for(text)):
        return text, fonts
    _note_missing_font(name, label)
    return _drawable(f"class {label}", label)


@cache
def _note_missing_font(name: str, label: int) -> None:
    advice = "install one that has, such as a Noto font"
    print(f"Note: pictures show {name!r} as class {label}, as no font has its letters; {advice}.", file=sys.stderr)
