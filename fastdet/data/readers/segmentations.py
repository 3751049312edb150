"""The box around a COCO segmentation: polygons, or the run lengths of a mask."""

from collections.abc import Iterator
from itertools import accumulate, pairwise

import msgspec

from fastdet.data.readers.shapes import Box, around_points


class _Mask(msgspec.Struct):
    size: tuple[int, int]  # height and width
    counts: list[int] | str  # runs down the columns, outside and inside by turns


def around_segmentation(raw: msgspec.Raw) -> Box | None:
    try:
        shape = msgspec.json.decode(raw or b"null", type=list[list[float] | float] | _Mask | None, strict=False)
    except msgspec.DecodeError as error:
        raise ValueError(f"has a broken `segmentation`: {error}") from error
    if isinstance(shape, _Mask):
        values = list(_corners_of_runs(shape))
    else:
        values = [value for part in shape or () for value in (part if isinstance(part, list) else [part])]
    return around_points(values) if values else None


def _corners_of_runs(mask: _Mask) -> Iterator[float]:
    counts, height = _unpack(mask.counts) if isinstance(mask.counts, str) else mask.counts, max(mask.size[0], 1)
    if not all(0 <= count < 1 << 32 for count in (height, *counts)):
        raise ValueError("has a broken `segmentation`: a run's length is negative or too large")
    for start, end in list(pairwise(accumulate(counts)))[::2]:
        (left, top), (right, bottom) = divmod(start, height), divmod(end - 1, height)
        if end > start:
            yield from (left, top, right + 1, bottom + 1) if left == right else (left, 0, right + 1, height)


def _unpack(text: str) -> list[int]:
    """COCO packs a number five bits to a character, low bits first, from the fourth on as a step from two before."""
    counts: list[int] = []
    value = bits = 0
    for code in (ord(character) - ord("0") for character in text):
        value, bits = value | (code & 0b11111) << bits, bits + 5
        if not code & 0b100000 or bits > 64:
            signed = value - (1 << bits) if code & 0b10000 else value
            counts.append(signed + (counts[-2] if len(counts) > 2 else 0))
            value = bits = 0
    return counts
