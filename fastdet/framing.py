"""How an image of any size and shape is shown to a model: stretched, letterboxed, or as overlapping tiles."""

import math
import operator
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, NamedTuple, Self

from fastdet.errors import FastdetError, option_name

Size = tuple[int, int]  # width, height
SizeLike = int | str | Sequence[int]
Window = tuple[float, float, float, float]  # left, top, right, bottom in an image's pixels; it may pass the edges

MAX_INPUT_SIDE = 4096
DEFAULT_OVERLAP = 0.25
MAX_OVERLAP = 0.75
MAX_TILES = 1_000_000
LEVEL_FACTOR = 3  # between the tiles of two levels, so that the coarser levels together add about an eighth
_TILE_SIDES = (16, 1 << 20)
_EDGE_MARGIN = 0.01  # of a tile: a box that ends this near to a cut is taken for a part of an object
_CENTRE_SLACK = 0.25  # of the overlap, by which two tiles' boxes for one object may differ without its loss
_HANDOVER = 0.85  # of a level's overlap: boxes of this size and more also count on the next level


def parse_size(name: str, value: SizeLike, low: int = 1, high: int = MAX_INPUT_SIDE) -> Size:
    """The width and height that the option `name` gives as `512`, `"640x384"` or `(640, 384)`."""
    sides: Any = value
    try:
        if isinstance(value, str):
            sides = [int(side) for side in re.split("[xX\N{MULTIPLICATION SIGN}]", value)]
        sides = [operator.index(side) for side in (sides if isinstance(sides, Sequence) else [sides])]
    except (TypeError, ValueError):
        sides = []
    if len(sides) not in (1, 2) or not all(low <= side <= high for side in sides):
        raise FastdetError(
            f"{option_name(name)} must be a side such as 512, or a width and height such as 640x384, from {low} to "
            f"{high:,} pixels; got {value!r}"
        )
    return sides[0], sides[-1]


def size_name(size: Size) -> str:
    return f"{size[0]} x {size[1]}"


def side_or_pair(size: Size) -> int | Size:
    return size[0] if size[0] == size[1] else size


class Tile(NamedTuple):
    """A window to run the model on, and which of the boxes found there count."""

    window: Window
    bounds: Window  # a box must lie within these
    centre_bounds: Window  # and its centre within these
    least_size: tuple[float, float]  # and it must be at least this wide or this high


class _Stretch(NamedTuple):
    """A tile along one axis. Each field is a start and an end."""

    window: tuple[float, float]
    bounds: tuple[float, float]
    centre_bounds: tuple[float, float]


@dataclass(frozen=True)
class Framing:
    """The rule that turns an image into a model's inputs. A model keeps the one that it was trained with.

    Tiles come in levels. The first has the given size, each further one three times as large, and the last shows the
    whole image. An object that is larger than one level's overlap, so that every tile may cut it, is left to the next.

    Attributes:
        size: the width and height of the model's input.
        keep_aspect: pad the image on the right or below (letterbox), instead of stretching it.
        tile: the width and height in the image's pixels of what one input shows, or None for the whole image.
        overlap: the least share of a tile's side that its neighbour shows too.
    """

    size: Size
    keep_aspect: bool = False
    tile: Size | None = None
    overlap: float = DEFAULT_OVERLAP

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", parse_size("input_size", self.size))
        if self.tile is not None:
            object.__setattr__(self, "tile", parse_size("tile", self.tile, *_TILE_SIDES))
        if not 0 <= self.overlap <= MAX_OVERLAP:
            raise FastdetError(f"{option_name('tile_overlap')} must be from 0 to {MAX_OVERLAP}, got {self.overlap}")

    def __str__(self) -> str:
        if self.tile is not None:
            tiles = f"tiles of {size_name(self.tile)} pixels that overlap by {self.overlap:.0%}"
            return f"{tiles}, at {size_name(self.size)}"
        return f"whole images, {'letterboxed' if self.keep_aspect else 'stretched'} to {size_name(self.size)}"

    def with_tiles(self, tile: SizeLike | None, overlap: float | None = None) -> Self:
        """None changes nothing, and 0 turns tiles off. One number is the longer side of a tile of the input's shape."""
        changed = self if overlap is None else replace(self, overlap=overlap)
        if tile is None:
            return changed
        if tile in (0, "0"):
            return replace(changed, tile=None)
        width, height = parse_size("tile", tile, *_TILE_SIDES)
        if str(tile).strip().isdecimal():
            width, height = (max(round(width * side / max(self.size)), _TILE_SIDES[0]) for side in self.size)
        return replace(changed, tile=(width, height))

    def tile_sizes(self, width: int, height: int) -> list[tuple[float, float]]:
        """For each level of an image of this size, finest first. Without tiles there is only the last."""
        if self.tile is None:
            fit = max(width / self.size[0], height / self.size[1])
            return [(self.size[0] * fit, self.size[1] * fit) if self.keep_aspect else (width, height)]
        whole = max(width / self.tile[0], height / self.tile[1], 1)
        factors = [1] if whole > 1 else []
        while factors and factors[-1] * (LEVEL_FACTOR + 1) < whole:  # or the next level would be all but the last
            factors.append(factors[-1] * LEVEL_FACTOR)
        return [(self.tile[0] * factor, self.tile[1] * factor) for factor in [*factors, whole]]

    def tiles(self, width: int, height: int) -> list[Tile]:
        """All that the model is shown of an image of this size, level by level and row by row."""
        tiles: list[Tile] = []
        least_size = (-math.inf, -math.inf)
        for across, down in self.tile_sizes(width, height):
            columns = list(self._stretches(width, across, self.size[0]))
            rows = list(self._stretches(height, down, self.size[1]))
            if len(columns) * len(rows) > MAX_TILES:
                raise FastdetError(f"A {width} x {height} image has more than the limit of {MAX_TILES:,} tiles")
            for row, column in product(rows, columns):
                window, bounds, centre_bounds = ((x[0], y[0], x[1], y[1]) for x, y in zip(column, row, strict=True))
                tiles.append(Tile(window, bounds, centre_bounds, least_size))
            least_size = (_HANDOVER * self.overlap * across, _HANDOVER * self.overlap * down)
        return tiles

    def _stretches(self, length: int, side: float, input_side: int) -> Iterator[_Stretch]:
        """Evenly spread tiles along one axis. Neighbours share out the boxes at the middle of their overlap."""
        if side > length - 0.5:
            shown = max(round(length * input_side / side), 1)  # the image fills whole pixels of the input
            yield _Stretch((0, length * input_side / shown), (-math.inf, math.inf), (-math.inf, math.inf))
            return
        gaps = math.ceil((length - side) / (side * (1 - self.overlap)))
        step, margin = (length - side) / gaps, _EDGE_MARGIN * side
        reach = step / 2 + _CENTRE_SLACK * (side - step)
        for index in range(gaps + 1):
            start = round(index * step)
            before, after = (math.inf if is_outer else 0.0 for is_outer in (index == 0, index == gaps))
            yield _Stretch(
                (start, start + side),
                (start + margin - before, start + side - margin + after),
                (start + side / 2 - reach - before, start + side / 2 + reach + after),
            )
