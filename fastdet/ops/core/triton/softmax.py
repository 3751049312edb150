"""The softmax of rows of logits of any length."""

import triton.language as tl

from fastdet.ops.core.triton.launch import device_function
from fastdet.ops.core.triton.strides import load_columns
from fastdet.ops.core.triton.sums import pairwise_sum

# Rows are read this many columns at a time: one 32-byte sector, and little waste on SSD's 21 or 81 columns.
COLUMNS = tl.constexpr(8)


@device_function
def softmax_terms(rows: tl.tuple, mask: tl.tensor, columns: tl.tensor, dtype: tl.constexpr) -> tl.tuple:
    """For each row from `locate_rows`: its largest logit, and the sum of `exp(logit - largest)`."""
    lanes = tl.arange(0, COLUMNS)[None, :]
    peaks = tl.full((mask.shape[0], COLUMNS), float("-inf"), dtype)
    start = 0
    while start < columns:
        inside = lanes < columns - start
        logits = load_columns(rows, start + lanes, mask[:, None] & inside).to(dtype)
        peaks = tl.where(inside & (logits > peaks), logits, peaks)
        start += COLUMNS
    peak = tl.max(peaks, 1)

    sums = tl.full((mask.shape[0], COLUMNS), 0, dtype)
    start = 0
    while start < columns:
        inside = lanes < columns - start
        logits = load_columns(rows, start + lanes, mask[:, None] & inside).to(dtype)
        sums += tl.where(inside, tl.exp(logits - peak[:, None]), 0.0)
        start += COLUMNS
    return peak, tl.where(mask, pairwise_sum(sums), 1.0)
