"""The images with the most mistakes, each as one JPEG with two sets of boxes to lay over it."""

import base64
import heapq
import os
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import simplejpeg
from numpy.typing import NDArray

from fastdet.data import Split, read_image, resize_image
from fastdet.data.images.decoding import Pixels
from fastdet.drawing.placement import place_captions
from fastdet.evaluation.mistakes import Outcome, Review
from fastdet.pixel_format import PixelFormat
from fastdet.wording import shortened

Corners = NDArray[np.float64]

_EXAMPLES, _MOST_BOXES, _MOST_JPEG_BYTES = 24, 300, 150_000
_PANEL = 540  # the longer side in the page's pixels, in which boxes and captions are laid out
_PICTURE = 900  # the longer side of the JPEG, for sharper screens
_LEAST_MISTAKE = 16  # in the panel; to show smaller ones, a part of the image is cut out
_MOST_WINDOWS = 500
_CAPTION_HEIGHT, _LETTER_WIDTH, _LONGEST_NAME = 14, 5.9, 24

# The style, which is a colour, and the words for each outcome.
_LOOKS = {
    Outcome.HIT: ("hit", "correct"),
    Outcome.IGNORED: ("ignored", "not counted"),
    Outcome.WRONG_CLASS: ("confused", "wrong class"),
    Outcome.SECOND_LABEL: ("false", "second label"),
    Outcome.DUPLICATE: ("false", "duplicate"),
    Outcome.LOOSE: ("false", "loose box"),
    Outcome.ON_NOTHING: ("false", "on nothing"),
    Outcome.LOW_SCORE: ("missed", "missed: score too low"),
    Outcome.NOT_FOUND: ("missed", "missed: not found"),
}


class Mark(NamedTuple):
    """A box or its caption, in the panel."""

    x: float
    y: float
    width: float
    height: float
    style: str
    text: str


class Panel(NamedTuple):
    mistakes: list[Mark]
    others: list[Mark]
    captions: list[Mark]
    left_out: int


class Example(NamedTuple):
    name: str
    image_size: tuple[int, int]
    window: list[int] | None  # the corners of the part that is shown, unless that is all
    counts: dict[str, int]  # by style, in the whole image
    size: tuple[int, int]  # of the panels
    jpeg: str  # in base 64
    truths: Panel
    found: Panel


def worst_examples(
    reviews: Sequence[Review], images: Split, names: Sequence[str], root: str, pixel_format: PixelFormat
) -> list[Example]:
    """By the number of mistakes, and among equals by how sure the model was of its false detections."""

    def badness(index: int) -> tuple[int, float]:
        return reviews[index].mistakes, float(reviews[index].found.scores[reviews[index].false].sum())

    worst = [index for index in heapq.nlargest(_EXAMPLES, range(len(reviews)), badness) if reviews[index].mistakes]
    paths = [images[index].path for index in worst]
    return [
        _example(reviews[index], read_image(path, pixel_format), _short_name(path, root), names)
        for index, path in zip(worst, paths, strict=True)
    ]


def _short_name(path: Path, root: str) -> str:
    """Without the folders above the data set, as the page may be passed on."""
    folder = root if os.path.isdir(root) else os.path.dirname(root)
    return path.relative_to(folder).as_posix() if path.is_relative_to(folder) else path.name


def _example(review: Review, image: Pixels, name: str, names: Sequence[str]) -> Example:
    found, truths = _corners(review.found.boxes), _corners(review.truths.boxes)
    image_size = image.shape[1], image.shape[0]
    x1, y1, x2, y2 = window = _window(np.vstack([found[review.false], truths[review.missed]]), image_size)
    scale = _PANEL / max(x2 - x1, y2 - y1)
    size = max(1, round((x2 - x1) * scale)), max(1, round((y2 - y1) * scale))

    def panel(boxes: Corners, labels: NDArray[np.int64], outcomes: NDArray[np.int64], endings: list[str]) -> Panel:
        return _panel((boxes - [x1, y1, x1, y1]) * scale, [names[label] for label in labels], endings, outcomes, size)

    confused = int((review.found_outcomes == Outcome.WRONG_CLASS).sum())
    counts = {
        "missed": int(review.missed.sum()),
        "false": int(review.false.sum()) - confused,
        "confused": confused,
        "hit": int((review.found_outcomes == Outcome.HIT).sum()),
    }
    scores = [f" {score:.2f}" for score in review.found.scores]
    return Example(
        name,
        image_size,
        None if window == [0, 0, *image_size] else window,
        counts,
        size,
        base64.b64encode(_jpeg(image[y1:y2, x1:x2])).decode(),
        panel(truths, review.truths.labels, review.truth_outcomes, [""] * len(truths)),
        panel(found, review.found.labels, review.found_outcomes, scores),
    )


def _corners(boxes: NDArray[np.float64]) -> Corners:
    return np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])


def _window(mistakes: Corners, image_size: tuple[int, int]) -> list[int]:
    """The whole image or, where the mistakes would be specks in it, the part that has the most of them."""
    usual_side = np.median(np.sqrt((mistakes[:, 2:] - mistakes[:, :2]).prod(axis=1)))
    if max(image_size) <= _PANEL * max(usual_side / _LEAST_MISTAKE, 1.5):
        return [0, 0, *image_size]
    sides = np.minimum(np.array([1, 0.75]) * _PANEL * max(usual_side / (2 * _LEAST_MISTAKE), 1), image_size).astype(int)
    centres = (mistakes[:, :2] + mistakes[:, 2:]) / 2
    starts = (centres[:: 1 + len(centres) // _MOST_WINDOWS] - sides / 2).clip(0, image_size - sides).astype(int)
    best = max(starts, key=lambda start: int(((centres >= start) & (centres <= start + sides)).all(axis=1).sum()))
    return [*best.tolist(), *(best + sides).tolist()]


def _jpeg(image: Pixels, longest: float = _PICTURE) -> bytes:
    scale = min(1, longest / max(image.shape[:2]))
    small = resize_image(image, (max(1, round(image.shape[1] * scale)), max(1, round(image.shape[0] * scale))))
    jpeg: bytes = simplejpeg.encode_jpeg(small, quality=80, colorsubsampling="420")
    return jpeg if len(jpeg) <= _MOST_JPEG_BYTES else _jpeg(small, 0.8 * max(small.shape[:2]))


def _panel(
    boxes: Corners, names: list[str], endings: list[str], outcomes: NDArray[np.int64], size: tuple[int, int]
) -> Panel:
    is_visible = ((boxes[:, 2:] > 0) & (boxes[:, :2] < size)).all(axis=1)
    is_mistake = outcomes >= Outcome.WRONG_CLASS
    mistakes = np.flatnonzero(is_visible & is_mistake)[:_MOST_BOXES].tolist()
    rows = [*mistakes, *np.flatnonzero(is_visible & ~is_mistake).tolist()][:_MOST_BOXES]

    def mark(row: int) -> Mark:
        x1, y1, x2, y2 = boxes[row].tolist()
        style, words = _LOOKS[Outcome(outcomes[row])]
        text = f"{shortened(names[row], 2 * _LONGEST_NAME)}{endings[row]} ({words})"
        return Mark(round(x1, 1), round(y1, 1), round(x2 - x1, 1), round(y2 - y1, 1), style, text)

    marks = list(map(mark, rows))
    # Only mistakes have captions, but those spare every box.
    texts = [shortened(names[row], _LONGEST_NAME) + endings[row] for row in mistakes]
    sizes = [(_caption_width(text), _CAPTION_HEIGHT) for text in texts]
    places = place_captions(boxes[rows].astype(np.float32), np.zeros(len(texts), np.int64), sizes, size)
    captions = [Mark(*place, *sizes[index], marks[index].style, texts[index]) for index, place in places.items()]
    # The smallest lie on top, where the pointer reaches them.
    layers = (marks[: len(mistakes)], marks[len(mistakes) :])
    wrong, others = (sorted(layer, key=lambda own: -own.width * own.height) for layer in layers)
    return Panel(wrong, others, captions, int(is_visible.sum()) - len(rows))


def _caption_width(text: str) -> int:
    """An estimate, as the browser chooses the font. It then fits the text to this."""
    widths = (
        0 if unicodedata.combining(own) else 1.75 if unicodedata.east_asian_width(own) in "WF" else 1 for own in text
    )
    return round(_LETTER_WIDTH * sum(widths)) + 6
