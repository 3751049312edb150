"""The default recipe's choice of input size, shape and tiles, from the training boxes and the time allowed.

A "side" here is the square root of an area, of a box or an image.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastdet.data import Split
from fastdet.framing import Framing, Size
from fastdet.models.darknet import is_body
from fastdet.models.timm_backbone import has_fixed_size
from fastdet.training.settings import Settings

_SMALL_SHARE, _LARGE_SHARE = 0.15, 0.97  # the quantiles that stand for the set's small and large objects
_SMALL_OBJECT_SIDE = 24  # what a small object should measure in the input: three cells of the finest map
_AMPLE_OBJECT_SIDE = 32  # and what it gets in a whole image, time allowing
_LEAST_SIDE = 192  # of the input, however little time there is
_AMPLE_SIDE = 320  # even large objects are placed better up to here, where there is time to spare
_SPARE_TIME = 2  # times what the least number of samples would need
_MOST_WHOLE_SIDE = 560  # past this, crops around the objects teach more for their cost than whole images
_TILE_SIDES = (256, 512)  # of the input
_OVERLAPS = (0.2, 0.35)
_STRIDE = 32
_WIDE, _MIXED, _MOST_ASPECT = 1.5, 2.0, 8.0


class _Objects(NamedTuple):
    """In the images' pixels."""

    small_side: float
    large_length: float  # along the longer side
    wanted_side: float  # of an input that shows whole images and their small objects well
    ample_side: float  # and of one that shows them amply


def is_size_open(settings: Settings) -> bool:
    """Darknet bodies and some transformers are made for one size."""
    backbone = str(settings.backbone)
    return settings.recipe == "default" and not is_body(backbone) and not has_fixed_size(backbone)


def choose_framing(settings: Settings, train: Split, given: Framing | float) -> Framing:
    """The user's settings, and the recipe's for the rest. `given` has the size, or is the most pixels to afford."""
    objects = _measure_objects(train) if settings.recipe == "default" else None
    is_known = train.widths > 0
    log_aspects = np.log(train.widths[is_known] / train.heights[is_known])
    fixed = given if isinstance(given, Framing) else None
    most_whole_side = max(_MOST_WHOLE_SIDE, 1.25 * _side(fixed.size)) if fixed else _MOST_WHOLE_SIDE
    is_tiled = bool(settings.tile)
    if settings.tile is None:
        is_tiled = objects is not None and objects.wanted_side > most_whole_side
    # Objects are not enlarged: that costs time and adds nothing.
    scale = min(_SMALL_OBJECT_SIDE / objects.small_side, 1.0) if objects else 1.0

    if isinstance(given, Framing):
        framing = given
    elif is_tiled:
        tile = Framing((1, 1)).with_tiles(settings.tile).tile
        tile_side = _side(tile) if tile else objects.large_length / _OVERLAPS[1] if objects else 0
        side = np.clip(min(scale * tile_side, math.sqrt(given)), *_TILE_SIDES)
        framing = Framing(_input_size(settings, side, tile[0] / tile[1] if tile else 1.0))
    else:
        side = max(objects.ample_side if objects else 0, min(math.sqrt(given / _SPARE_TIME), _AMPLE_SIDE))
        aspect = float(np.exp(log_aspects.mean()).clip(1 / _MOST_ASPECT, _MOST_ASPECT))
        framing = Framing(_input_size(settings, min(side, math.sqrt(given), _MOST_WHOLE_SIDE), aspect))

    keep_aspect = settings.keep_aspect
    if keep_aspect is None:
        keep_aspect = framing.keep_aspect
        if settings.recipe == "default" and settings.weights is None and not is_tiled:
            keep_aspect = _is_aspect_worth_keeping(log_aspects, framing.size)
    framing = replace(framing, keep_aspect=keep_aspect)
    if not is_tiled:
        return framing.with_tiles(0 if objects or settings.tile == 0 else None, settings.tile_overlap)
    framing = framing.with_tiles(settings.tile or round(max(framing.size) / scale), settings.tile_overlap)
    if settings.tile_overlap is None and objects is not None and framing.tile is not None:
        overlap = np.clip(1.15 * objects.large_length / min(framing.tile), *_OVERLAPS)
        framing = replace(framing, overlap=round(float(overlap), 2))
    return framing


def _measure_objects(train: Split) -> _Objects | None:
    used = ~train.ignore
    if not used.any():
        return None
    extents, labels = (train.boxes[:, 2:] - train.boxes[:, :2])[used], train.labels[used]
    sides, image_sides = np.sqrt(extents.prod(axis=1)), np.sqrt(train.widths * train.heights)[train.image_indices[used]]
    weights = np.bincount(labels)[labels] ** -0.75  # AP weighs the classes alike, but a few boxes may be slips
    wanted, ample = (image_sides * np.minimum(goal / sides, 1) for goal in (_SMALL_OBJECT_SIDE, _AMPLE_OBJECT_SIDE))
    return _Objects(
        _quantile(sides, _SMALL_SHARE, weights),
        _quantile(extents.max(axis=1), _LARGE_SHARE, np.ones(len(sides))),
        _quantile(wanted, 1 - _SMALL_SHARE, weights),
        _quantile(ample, 1 - _SMALL_SHARE, weights),
    )


def _quantile(values: NDArray[np.floating], share: float, weights: NDArray[np.floating]) -> float:
    order = values.argsort()
    return float(values[order[weights[order].cumsum().searchsorted(share * weights.sum())]])


def _side(size: Size) -> float:
    return math.sqrt(size[0] * size[1])


def _input_size(settings: Settings, side: float, aspect: float) -> Size:
    side = max(side, _LEAST_SIDE)
    if settings.model == "yolov1":  # one or two cells of the backbone's last map for each of the grid's
        step = _STRIDE * (settings.grid_size or 7)
        return (2 * step, 2 * step) if side > math.sqrt(2) * step and 2 * step <= _MOST_WHOLE_SIDE else (step, step)
    rows = max(round(side / math.sqrt(aspect) / _STRIDE), 2)
    return _STRIDE * max(round(rows * aspect), 2), _STRIDE * rows


def _is_aspect_worth_keeping(log_aspects: NDArray[np.floating], size: Size) -> bool:
    """A model learns the usual distortion, and padding wastes pixels. But shapes must not differ too much.

    A wide or tall input that fits the images loses nothing by padding, and would distort other shapes the most.
    """
    own = math.log(size[0] / size[1])
    fits_and_is_wide = abs(own) >= math.log(_WIDE) and abs(np.median(log_aspects) - own) < 0.15
    return bool(fits_and_is_wide or np.quantile(abs(log_aspects - log_aspects.mean()), 0.9) > math.log(_MIXED))
