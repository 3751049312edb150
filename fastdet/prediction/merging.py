"""From the detections in an image's tiles to the image's own."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastdet import ops
from fastdet.framing import Size, Tile

Found = dict[str, Tensor]  # `boxes`, `scores` and `labels`, by falling score
Arrays = dict[str, NDArray[Any]]  # the same


class Merging(NamedTuple):
    """The NMS between tiles, which should be that within them."""

    iou_threshold: float
    class_agnostic: bool = False


def unpadded(detections: ops.Detections) -> list[Arrays]:
    # Every torch call gives up the GIL and queues for it behind the decoding threads; numpy's small ones do not.
    arrays = {name: getattr(detections, name).numpy(force=True) for name in ("boxes", "scores", "labels")}
    return [
        {name: array[row, :count] for name, array in arrays.items()}
        for row, count in enumerate(detections.counts.tolist())
    ]


def counts_in(tile: Tile, boxes: NDArray[Any]) -> NDArray[np.bool_]:
    """Which of these boxes, in the image's pixels, are the tile's to report."""
    starts, ends = boxes[:, :2], boxes[:, 2:]
    centres = (starts + ends) / 2
    is_cut = (starts < tile.bounds[:2]) | (ends > tile.bounds[2:])
    is_neighbours = (centres < tile.centre_bounds[:2]) | (centres > tile.centre_bounds[2:])
    is_for_finer_tiles = (ends - starts < tile.least_size).all(axis=1)
    return np.asarray(~((is_cut | is_neighbours).any(axis=1) | is_for_finer_tiles))


def place(found: Arrays, tile: Tile, size: Size) -> Found:
    """Of the detections in 0..1 of a tile, those that count there, clipped and in the pixels of its image."""
    window, limits = (np.array(values, found["boxes"].dtype) for values in (tile.window, size * 2))
    boxes = found["boxes"].clip(0, 1) * np.tile(window[2:] - window[:2], 2) + np.tile(window[:2], 2)
    is_padding = ((boxes[:, :2] >= limits[:2]) & (window[2:] > limits[:2])).any(axis=1)
    kept = counts_in(tile, boxes) & ~is_padding
    # Indexing copies, so that a kept result holds neither its batch's padding nor pinned memory.
    return {name: torch.from_numpy(own[kept]) for name, own in (found | {"boxes": np.minimum(boxes, limits)}).items()}


def merge(parts: Sequence[Found], merging: Merging) -> Found:
    """The detections of one image, from what `place` gave for each of its tiles."""
    if len(parts) == 1:
        return parts[0]
    found = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
    groups = torch.zeros_like(found["labels"]) if merging.class_agnostic else found["labels"]
    kept = ops.batched_nms(found["boxes"], found["scores"], groups, merging.iou_threshold)
    return {name: column[kept] for name, column in found.items()}
