"""From 16-bit values to 8 bits. Sensors fill little of that range: 12 bits, or a few hundred levels of heat."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdet.pixel_format import FULL_16_BITS

Range = tuple[int, int]

_TAIL_PERCENT = 0.1
_MAX_SAMPLES = 1 << 20
_FEWEST_LEVELS = 32
_NO_DATA = (-0x8000, *FULL_16_BITS)
_SPANS_FOR_SPOTS = 2  # beyond the scene's own span, which then keeps a third of the levels


def to_8_bits(values: NDArray[Any], pixel_range: Range | None) -> NDArray[np.uint8]:
    """Spread `pixel_range`, or else the values' own, evenly over 0..255."""
    low, high = pixel_range or own_range(values) or FULL_16_BITS
    if values.dtype == np.uint16 and values.size > 1 << 16:
        return np.asarray(to_8_bits(np.arange(1 << 16), (low, high))[values])
    steps = values.astype(np.int64).clip(low, high) - low
    # 256 equal bins, or in a range with fewer values than that, one level for each.
    levels = steps * 256 // (high - low + 1) if high - low >= 255 else steps * 255 // (high - low)
    return np.asarray(levels, np.uint8)


def own_range(values: NDArray[Any]) -> Range | None:
    """The span of `[H, W, C]` values without stuck pixels and no-data fill, or None if the image is flat."""
    lowest, highest = int(values.min()), int(values.max())
    sample = values.reshape(-1, values.shape[-1])[:: values.size // _MAX_SAMPLES + 1]
    measured = sample[~np.isin(sample, _NO_DATA)]
    low, high = np.percentile(measured, (_TAIL_PERCENT, 100 - _TAIL_PERCENT)) if measured.size else (0, 0)
    if high - low >= 1:
        # The tails may be the very objects, so only values far beyond them are outliers.
        inliers = sample[(sample >= 2 * low - high) & (sample <= 2 * high - low)]
        room, extremes = _SPANS_FOR_SPOTS * (high - low), (lowest, highest)
        lowest, highest = int(inliers.min()), int(inliers.max())
        # A small hot or cold spot must stand out from the scene's noise, and not be clipped to the same white or black.
        if extremes[0] < lowest and (spots := _spots(values, np.maximum)).size:
            lowest = min(lowest, int(max(spots.min(), low - room)))
        if extremes[1] > highest and (spots := _spots(values, np.minimum)).size:
            highest = max(highest, int(min(spots.max(), high + room)))
    return (lowest, highest) if lowest < highest else None


def _spots(values: NDArray[Any], weaker: np.ufunc) -> NDArray[Any]:
    """The values that a whole 2 x 2 patch reaches, which a stuck pixel or line does not."""
    rows = weaker(values[1:], values[:-1])
    patches = weaker(rows[:, 1:], rows[:, :-1])
    return np.asarray(patches[~np.isin(patches, _NO_DATA)])


def shared_range(ranges: Sequence[Range]) -> Range | None:
    """A range that covers all of these, or None if it would leave the typical image too few levels."""
    if not ranges:
        return None
    lows, highs = np.array(ranges).T
    low, high = int(lows.min()), int(highs.max())
    return (low, high) if np.median(highs - lows) * 256 >= _FEWEST_LEVELS * (high - low) else None
