"""SSD's priors (default boxes)."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from fastdet.errors import FastdetError
from fastdet.framing import Size, parse_size

MAX_PRIORS = 1_000_000
_SMALLEST_FITTED_SIZE = 10.0  # smaller priors would leave gaps between cells that are 8 pixels apart
_SMALL_OBJECT_QUANTILE = 0.03  # not the minimum, which is often a slip of the mouse
_SSD512_FROM = 448  # the input's longer side
_SSD512_SIZES = (35.84, 76.8, 153.6, 230.4, 307.2, 384.0, 460.8, 537.6)
_SSD512_RATIOS = ((2,), (2, 3), (2, 3), (2, 3), (2, 3), (2,), (2,))
_SHARED_SIZE, _SHARED_RATIOS = 3, (1.6, 2.8)  # the size is in steps


def level_count(input_size: Size) -> int:
    """SSD300 predicts from six maps, and SSD512 from seven."""
    return 7 if max(input_size) >= _SSD512_FROM else 6


def _pair(value: Any) -> tuple[Any, Any]:
    return value if isinstance(value, tuple) else (value, value)


def _number_or_pair(convert: Callable[[Any], Any], value: Any) -> Any:
    across, down = map(convert, value if isinstance(value, list | tuple) else (value, value))
    return across if across == down else (across, down)


@dataclass(frozen=True)
class PriorLayout:
    """Where the priors lie, in pixels of the input. The defaults are SSD300's 8,732.

    Attributes:
        maps: cells per side, or across and down, for each level.
        steps: the distance between cell centres, likewise.
        sizes: each level's small square, then one more: its large square is `sqrt(size * next size)`.
        ratios: each level's aspect ratios; each gives a wide and a tall box with the small square's area.
        clamp_centres: clamp `cx, cy` to 0..1 as well as `w, h`.
        input_size: the input's width and height.
    """

    maps: Sequence[int | Size] = (38, 19, 10, 5, 3, 1)
    steps: Sequence[float | tuple[float, float]] = (8, 16, 32, 64, 100, 300)
    sizes: Sequence[float] = (30, 60, 111, 162, 213, 264, 315)
    ratios: Sequence[Sequence[float]] = ((2,), (2, 3), (2, 3), (2, 3), (2,), (2,))
    clamp_centres: bool = True
    input_size: Size = (300, 300)

    def __post_init__(self) -> None:
        try:  # plain numbers in tuples can be saved and compared, whatever arrays or sets they came in
            plain = {
                "maps": tuple(_number_or_pair(operator.index, cells) for cells in self.maps),
                "steps": tuple(_number_or_pair(float, step) for step in self.steps),
                "sizes": tuple(map(float, self.sizes)),
                "ratios": tuple(tuple(map(float, level)) for level in self.ratios),
                "input_size": parse_size("input_size", self.input_size),
            }
        except (TypeError, ValueError) as error:
            raise FastdetError(f"Priors need lists of numbers, and for ratios one list per map: got {self}") from error
        for name, values in plain.items():
            object.__setattr__(self, name, values)
        if not len(self.maps) == len(self.steps) == len(self.ratios) == len(self.sizes) - 1:
            raise FastdetError(f"Priors need one step and one list of ratios per map, and one size more: got {self}")
        groups = [*map(_pair, (*self.maps, *self.steps)), self.sizes, *self.ratios]
        if not all(0 < number < math.inf for group in groups for number in group):
            raise FastdetError(f"The priors' maps, steps, sizes and ratios must be positive: got {self}")
        count = sum(math.prod(_pair(cells)) * own for cells, own in zip(self.maps, self.per_cell, strict=True))
        if count > MAX_PRIORS:
            raise FastdetError(f"There would be {count:,} priors, above the limit of {MAX_PRIORS:,}")

    @classmethod
    def for_maps(cls, input_size: Size, maps: Sequence[Size], steps: Sequence[Size]) -> Self:
        """The sizes and ratios of the paper's model with this many maps, scaled to the input."""
        side, sizes, ratios = (512, _SSD512_SIZES, _SSD512_RATIOS) if len(maps) == 7 else (300, cls.sizes, cls.ratios)
        scale = math.sqrt(math.prod(input_size)) / side
        return cls(maps, steps, [round(size * scale, 2) for size in sizes], ratios, input_size=input_size)

    @classmethod
    def for_shared_head(cls, input_size: Size, maps: Sequence[Size], steps: Sequence[Size]) -> Self:
        """The same priors on every level, in units of its step."""
        sizes = [_SHARED_SIZE * across for across, _ in steps]
        return cls(maps, steps, [*sizes, 2 * sizes[-1]], [_SHARED_RATIOS] * len(maps), input_size=input_size)

    @property
    def per_cell(self) -> list[int]:
        return [2 + 2 * len(ratios) for ratios in self.ratios]

    def generate(self) -> Tensor:
        """`[P,4]` as `cx, cy, w, h` in 0..1, ordered by level, row, column and shape."""
        levels = []
        for level, (cells, step, ratios) in enumerate(zip(self.maps, self.steps, self.ratios, strict=True)):
            size = self.sizes[level]
            large = math.sqrt(size * self.sizes[level + 1])
            shapes = [(size, size), (large, large)]
            for root in map(math.sqrt, ratios):
                shapes += [(size * root, size / root), (size / root, size * root)]
            x, y = (
                (torch.arange(count, dtype=torch.float64) + 0.5) * distance
                for count, distance in zip(_pair(cells), _pair(step), strict=True)
            )
            priors = torch.empty(len(y), len(x), len(shapes), 4, dtype=torch.float64)
            priors[..., 0] = x[None, :, None]
            priors[..., 1] = y[:, None, None]
            priors[..., 2:] = torch.tensor(shapes, dtype=torch.float64)
            levels.append(priors.view(-1, 4) / torch.tensor(self.input_size * 2))
        priors = torch.cat(levels).float()
        priors[:, 0 if self.clamp_centres else 2 :].clamp_(0, 1)
        return priors

    def fitted_to(self, boxes: Tensor) -> Self:
        """A layout whose finest level reaches down to the small ones among `boxes [...,4]` (corners in 0..1).

        Coarser levels shrink less and less, and the largest size stays, so large objects remain covered. Empty
        boxes, such as padding, do not count.
        """
        if boxes.numel() and boxes.shape[-1] != 4:
            raise FastdetError(f"boxes must have shape [..., 4], got {list(boxes.shape)}")
        corners = boxes.reshape(-1, 4)
        extents = corners[:, 2:] - corners[:, :2]
        sides = extents[(extents > 0).all(dim=1)].prod(dim=1).sqrt() * math.sqrt(math.prod(self.input_size))
        if len(sides) == 0:
            return self
        small = float(sides.kthvalue(1 + int(_SMALL_OBJECT_QUANTILE * len(sides))).values)
        shrink = min(1.0, max(small, _SMALLEST_FITTED_SIZE) / self.sizes[0])
        sizes = (size * shrink ** (1 - level / len(self.maps)) for level, size in enumerate(self.sizes))
        return replace(self, sizes=tuple(round(size, 1) for size in sizes))
