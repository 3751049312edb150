"""The last step of a loss: adding up the programs' shares in a fixed order, so that results repeat bit for bit."""

import triton.language as tl

from fastdet.ops.core.triton.launch import device_function

BLOCK = tl.constexpr(128)
# Each program writes a row of this many sums.
TERMS = tl.constexpr(4)


@device_function
def store_share(shares: tl.tensor, terms: tl.tuple) -> None:
    for term in tl.static_range(len(terms)):
        tl.store(shares + tl.program_id(0).to(tl.int64) * TERMS + term, terms[term])


@device_function
def sum_shares(shares: tl.tensor, count: tl.tensor, term: tl.constexpr) -> tl.tensor:
    sums = tl.full((BLOCK,), 0, shares.dtype.element_ty)
    start = 0
    while start < count:
        index = start + tl.arange(0, BLOCK)
        sums += tl.load(shares + index.to(tl.int64) * TERMS + term, index < count, 0.0)
        start += BLOCK
    return tl.sum(sums, 0)
