"""Sums in a fixed order, so that results repeat bit for bit. A loss's programs each store a row of partial sums."""

import triton.language as tl

from fastdet.ops.core.triton.launch import device_function

BLOCK = tl.constexpr(128)
# The length of a row of partial sums.
TERMS = tl.constexpr(4)


@device_function
def pairwise_sum(values: tl.tensor) -> tl.tensor:
    """The sum of each row of a block, by halves. The order of a `tl.sum` depends on which thread holds which value."""
    if values.shape[1] == 1:
        return tl.reshape(values, (values.shape[0],))
    else:
        return pairwise_sum(tl.sum(tl.reshape(values, (values.shape[0], 2, values.shape[1] // 2)), 1))


@device_function
def store_partial_sums(partial_sums: tl.tensor, terms: tl.tuple) -> None:
    """Store this program's row. Each term is a scalar, or a block to add up."""
    for term in tl.static_range(len(terms)):
        value = terms[term]
        if len(value.shape) > 0:
            value = tl.sum(pairwise_sum(tl.reshape(value, (1, value.numel))), 0)
        tl.store(partial_sums + tl.program_id(0).to(tl.int64) * TERMS + term, value)


@device_function
def add_partial_sums(partial_sums: tl.tensor, count: tl.tensor, term: tl.constexpr) -> tl.tensor:
    """One term's total over `count` rows."""
    sums = tl.full((BLOCK,), 0, partial_sums.dtype.element_ty)
    start = 0
    while start < count:
        index = start + tl.arange(0, BLOCK)
        sums += tl.load(partial_sums + index.to(tl.int64) * TERMS + term, index < count, 0.0)
        start += BLOCK
    return tl.sum(sums, 0)
