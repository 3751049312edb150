"""Hard-negative mining: one program per image finds the lowest loss to keep by radix selection, with no sort."""

import triton.language as tl
from torch import Tensor

from fastdet.ops.core.triton.launch import device_function, kernel
from fastdet.ops.core.triton.ranking import SCAN, find_cut, precedes, rank_key


@device_function
def mining_cut(read: tl.constexpr, source: tl.tuple, prior_count: tl.tensor, ratio: tl.tensor) -> tl.tuple:
    """The key and position that the mined negatives precede, and the number of positives.

    `source` starts with the losses, and `read` lets only negatives take part.
    """
    tally = tl.full((SCAN,), 0, tl.int32)
    start = 0
    while start < prior_count:
        index = start + tl.arange(0, SCAN)
        tally += read(source, index, index < prior_count)[2].to(tl.int32)
        start += SCAN
    negatives = tl.sum(tally, 0)
    wanted = tl.full((), ratio, tl.float64) * tl.maximum(prior_count - negatives, 1).to(tl.float64)
    quota = tl.minimum(wanted, negatives.to(tl.float64)).to(tl.int32)
    key_type: tl.constexpr = tl.uint32 if source[0].dtype.element_ty == tl.float32 else tl.uint64
    key, position = find_cut(read, source, (prior_count, quota, quota), negatives, key_type)
    return key, position, prior_count - negatives


@device_function
def _read_negatives(source: tl.tuple, index: tl.tensor, mask: tl.tensor) -> tl.tuple:
    loss, positive = source
    return rank_key(tl.load(loss + index, mask)), index, mask & (tl.load(positive + index, mask) == 0)


@kernel(warps=16)
def _mine(loss: tl.tensor, positive: tl.tensor, mined: tl.tensor, prior_count: tl.int32, ratio: tl.float64) -> None:
    first = tl.program_id(0).to(tl.int64) * prior_count
    source = (loss + first, positive + first)
    cut_key, cut_position, _positives = mining_cut(_read_negatives, source, prior_count, ratio)
    start = 0
    while start < prior_count:
        index = start + tl.arange(0, SCAN)
        key, position, negative = _read_negatives(source, index, index < prior_count)
        tl.store(mined + first + index, negative & precedes(key, position, cut_key, cut_position), index < prior_count)
        start += SCAN


def mine_hard_negatives(loss: Tensor, positive: Tensor, ratio: float) -> Tensor:
    batch, prior_count = loss.shape
    mined = positive.new_empty((batch, prior_count))
    _mine(batch, (loss, positive, mined), prior_count, ratio)
    return mined
