"""Selecting and sorting within one program.

An entry is an unsigned key and a distinct position; the lower pair ranks first. Callers describe their entries by a
function `read(source, index, mask)` that returns the keys, the positions and which entries take part.
"""

import triton.language as tl

from fastdet.ops.core.checks import MAX_SIZE
from fastdet.ops.core.triton.launch import device_function

# Entries that a program of 16 warps reads at once.
SCAN = tl.constexpr(2048)
# Triton's histogram slows down with every further bit.
DIGIT_BITS = tl.constexpr(6)
BINS = tl.constexpr(64)
POSITION_BITS = tl.constexpr(31)
LAST_POSITION = tl.constexpr(MAX_SIZE)


@device_function
def _flip_positive(bits: tl.tensor) -> tl.tensor:
    magnitude: tl.constexpr = (1 << (bits.dtype.primitive_bitwidth - 1)) - 1
    return tl.where(bits > magnitude, bits, bits ^ magnitude)


@device_function
def rank_key(value: tl.tensor) -> tl.tensor:
    """An unsigned integer that falls as the value rises. -0 equals 0, and NaN ranks first."""
    bits = tl.where(value == 0, 0.0, value).to(tl.uint32 if value.dtype == tl.float32 else tl.uint64, bitcast=True)
    return tl.where(value == value, _flip_positive(bits), 0)


@device_function
def key_value(key: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return _flip_positive(key).to(dtype, bitcast=True)


@device_function
def precedes(key: tl.tensor, position: tl.tensor, other_key: tl.tensor, other_position: tl.tensor) -> tl.tensor:
    return (key < other_key) | ((key == other_key) & (position < other_position))


@device_function
def _radix_search(
    read: tl.constexpr, source: tl.tuple, limits: tl.tuple, bound: tl.tensor, bits: tl.constexpr, tie: tl.tensor
) -> tl.tuple:
    """A bound with `fewest` to `most` keys below it, and their number, which falls short if many equal the bound.

    With a `tie`, the bound is on the positions of the entries that have that key.
    """
    count, fewest, most = limits
    below = 0
    shift = tl.full((), bits, tl.int32)
    while (below < fewest) & (shift > 0):
        shift = tl.maximum(shift - DIGIT_BITS, 0)
        histogram = tl.full((BINS,), 0, tl.int32)
        start = 0
        while start < count:
            index = start + tl.arange(0, SCAN)
            value, position, counted = read(source, index, index < count)
            if tie is not None:
                counted &= value == tie
                value = position.to(tl.uint32)
            digit = (value - bound) >> shift.to(bound.dtype)
            histogram += tl.histogram(digit.to(tl.int32), BINS, counted & (value >= bound) & (digit < BINS))
            start += SCAN
        fits = below + tl.cumsum(histogram, 0) <= most
        # One reduction gives both the entries and the bins that fit.
        fitting = tl.sum(tl.where(fits, histogram.to(tl.int64) * BINS + 1, 0), 0)
        below += (fitting // BINS).to(tl.int32)
        bound += (fitting % BINS).to(bound.dtype) << shift.to(bound.dtype)
    return bound, below


@device_function
def find_cut(
    read: tl.constexpr, source: tl.tuple, limits: tl.tuple, total: tl.tensor, key_type: tl.constexpr
) -> tl.tuple:
    """A key and position that `fewest` to `most` of the `total` entries precede, or all if there are no more than that.

    `limits` is the number of indices to read, `fewest` and `most`.
    """
    count, fewest, most = limits
    key = tl.full((), (1 << key_type.primitive_bitwidth) - 1, key_type)
    position = tl.full((), LAST_POSITION, tl.int32)
    if total > most:
        key, below = _radix_search(read, source, limits, tl.full((), 0, key_type), key_type.primitive_bitwidth, None)
        tie_limits = (count, fewest - below, most - below)
        first_left, _ = _radix_search(read, source, tie_limits, tl.full((), 0, tl.uint32), POSITION_BITS, key)
        position = first_left.to(tl.int32)
    return key, position


@device_function
def rank_by_counting(
    read: tl.constexpr, source: tl.tuple, count: tl.tensor, key: tl.tensor, position: tl.tensor, block: tl.constexpr
) -> tl.tensor:
    """How many entries precede each of these. On short lists this beats a sorting network and its barriers."""
    ahead = tl.full((block, key.shape[0]), 0, tl.int32)
    start = 0
    while start < count:
        index = start + tl.arange(0, block)[:, None]
        other_key, other_position, counted = read(source, index, index < count)
        ahead += (counted & precedes(other_key, other_position, key[None, :], position[None, :])).to(tl.int32)
        start += block
    return tl.sum(ahead, 0)
