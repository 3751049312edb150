"""Where captions go, so that they hide neither the objects nor each other."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Size = tuple[int, int]
Corners = NDArray[np.float32]

_MOST_HIDDEN = 0.15  # of any box, by all captions together
_MOST_CAPTIONS = 5000  # each is compared with every box


def place_captions(
    boxes: Corners, groups: NDArray[np.int64], sizes: Sequence[Size], picture: Size
) -> dict[int, tuple[int, int]]:
    """The top left corner of each caption that has room, by the position of its box. Earlier boxes choose first.

    One box of every group keeps its caption even in a solid crowd, since the picture then needs no legend.
    """
    crowd = _Crowd(boxes, picture)
    shortfalls = [crowd.try_caption(index, size) for index, size in enumerate(sizes[:_MOST_CAPTIONS])]
    for group in np.setdiff1d(groups, groups[list(crowd.places)]):
        members = np.flatnonzero(groups == group).tolist()
        index = min(members, key=lambda own: shortfalls[own] if own < len(shortfalls) else np.inf)
        crowd.try_caption(index, sizes[index], force=True)
    return crowd.places


class _Crowd:
    """The boxes and the captions so far, as obstacles of which only so much may be covered."""

    def __init__(self, boxes: Corners, picture: Size) -> None:
        self.places: dict[int, tuple[int, int]] = {}
        self._count, self._picture = len(boxes), picture
        self._obstacles = np.hstack([boxes.T, np.zeros_like(boxes.T)])  # [4, 2N]: the boxes, then their captions
        self._areas = np.append((boxes[:, 2:] - boxes[:, :2]).prod(axis=1).clip(min=1), np.ones(len(boxes)))
        self._allowances = np.repeat([_MOST_HIDDEN, 0.0], len(boxes))

    def try_caption(self, index: int, size: Size, *, force: bool = False) -> float:
        """Places it at the first spot that has room. Returns by how much the best spot lacks room."""
        spots = self._spots(index, size)
        (left, top), (right, bottom) = spots.min(axis=0), spots.max(axis=0) + size
        x1, y1, x2, y2 = self._obstacles
        near = np.flatnonzero((x1 < right) & (x2 > left) & (y1 < bottom) & (y2 > top))
        corners, starts = self._obstacles[:, near], spots[..., None]
        sides = np.minimum(corners[2:], (spots + size)[..., None]) - np.maximum(corners[:2], starts)
        hidden = np.maximum(sides, 0).prod(axis=1) / self._areas[near]
        # A caption that dwarfs its box would seem to belong to any other that it touches.
        allowed = np.maximum(self._allowances[near], 0) * (2 * size[0] * size[1] <= self._areas[index])
        shortfalls = np.maximum(hidden - allowed, 0).sum(axis=1)
        best = int(shortfalls.argmin())
        if force or not shortfalls[best]:
            x, y = self.places[index] = tuple(spots[best].tolist())
            self._allowances[near] -= hidden[best]
            self._obstacles[:, self._count + index] = x, y, x + size[0], y + size[1]
        return float(shortfalls[best])

    def _spots(self, index: int, size: Size) -> NDArray[np.int64]:
        """Above the box, inside its top and below it, each from the left and the right, moved into the picture."""
        x1, y1, x2, y2 = map(round, self._obstacles[:, index].tolist())
        lefts = [max(0, min(x, self._picture[0] - size[0])) for x in (x1, x2 - size[0])]
        tops = [max(0, min(y, self._picture[1] - size[1])) for y in (y1 - size[1], y1, y2)]
        return np.array([(x, y) for y in tops for x in lefts])
