"""Hard-negative mining."""

import torch
from torch import Tensor


def mine_hard_negatives(loss: Tensor, positive: Tensor, ratio: float) -> Tensor:
    # Some devices lack the float64 that a fractional ratio needs.
    positives = positive.sum(1, keepdim=True).clamp(min=1)
    ratio = min(ratio, loss.shape[1])
    quota = positives * int(ratio) if ratio == int(ratio) else (positives.cpu().double() * ratio).long().to(loss.device)
    # A GPU's radix sort orders NaNs by their bits, and ranks one with the sign bit lowest.
    order = loss.masked_fill(loss.isnan(), torch.nan).argsort(dim=1, descending=True, stable=True)
    negative = ~positive.gather(1, order)
    return torch.empty_like(positive).scatter(1, order, negative & (negative.cumsum(1) <= quota))
