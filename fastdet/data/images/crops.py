"""Where in a large image a training crop lies."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from fastdet.data.images.augmentation import Augmentation, Boxes
from fastdet.data.images.views import View, shown_boxes
from fastdet.framing import Framing, Size, Window

_AROUND_AN_OBJECT = 0.75  # the other crops are prediction's own tiles, which teach the background on every level


def random_window(
    framing: Framing, size: Size, tile: Window, boxes: Boxes, labels: NDArray[np.int64], rng: np.random.Generator
) -> Window:
    """`tile`, or more often a tile-sized window anywhere around an object, on a level that has to find that object."""
    if not len(boxes) or rng.random() >= _AROUND_AN_OBJECT:
        return tile
    chances = np.bincount(labels)[labels] ** -0.5  # a rare class counts as much in AP as a common one
    start, end = boxes[rng.choice(len(boxes), p=chances / chances.sum())].reshape(2, 2)
    levels = np.array(framing.tile_sizes(*size))
    # From the first level that can show it whole to the first that is sure to.
    first, last = ((end - start > share * levels[:-1]).any(axis=1).sum() for share in (1, framing.overlap))
    sides = levels[rng.integers(first, last + 1)]
    corner = end - sides + rng.random(2) * (sides - (end - start))
    left, top = corner.clip(0, np.maximum(size - sides, 0)).tolist()
    return left, top, left + sides[0], top + sides[1]


def draw_within(augmentation: Augmentation, window: Window, boxes: Boxes, size: Size, rng: np.random.Generator) -> View:
    """An augmentation's view of a window, which it takes for the whole image. Zooming out shows the surroundings."""
    # Its limits on a crop's shape are meant for a square input.
    origin, scale = np.array(window[:2] * 2, np.float32), np.array([1, size[0] / size[1]] * 2, np.float32)
    inside = (boxes - origin) * scale
    width, height = (window[2] - window[0]), (window[3] - window[1]) * size[0] / size[1]
    view = augmentation.draw(round(width), round(height), inside[shown_boxes(inside / ([width, height] * 2))[1]], rng)
    left, top, right, bottom = (np.array(view.window) / scale + origin).tolist()
    return replace(view, window=(left, top, right, bottom))
