from functools import partial

import torch

from benchmarks.cases import Benchmark, Case
from benchmarks.implementation import Implementation
from benchmarks.inputs import SSD_PRIORS, SSD_SIZES, seed


def losses(batch, prior_count=SSD_PRIORS, positive_share=0.01, equal_losses=False):
    seed()
    loss = torch.ones(batch, prior_count) if equal_losses else torch.empty(batch, prior_count).exponential_()
    positive = torch.rand(batch, prior_count) < positive_share
    positive[:, 0] = True  # torchvision mines nothing in an image without one
    return loss, positive


def mine_with_sorts(loss, positive):
    """The ranking by two sorts that torchvision's `SSD.compute_loss` does inline."""

    def call():
        order = loss.masked_fill(positive, -torch.inf).argsort(dim=1, descending=True)
        return order.argsort(dim=1) < 3 * positive.sum(1, keepdim=True)

    return Implementation(call, lambda mined: mined & ~positive)


def mine_with_topk(loss, positive):
    """The best form in plain PyTorch."""

    def call():
        quotas = 3 * positive.sum(1, keepdim=True)
        most = min(int(quotas.max()), loss.shape[1])
        hardest = loss.masked_fill(positive, -torch.inf).topk(most).indices
        return torch.zeros_like(positive).scatter_(1, hardest, torch.arange(most, device=loss.device) < quotas)

    return Implementation(call, lambda mined: mined & ~positive)


BENCHMARKS = [
    Benchmark(
        "mine_hard_negatives",
        peers={"torchvision": mine_with_sorts, "torch.topk": mine_with_topk},
        headline=[Case("batch 32", partial(losses, 32), goal=8)],
        typical=Case("batch 8", partial(losses, 8)),
        sweep=[
            *(Case(label, partial(losses, batch, priors)) for label, batch, priors in SSD_SIZES),
            Case("equal losses", partial(losses, 32, equal_losses=True), ties=True),
            Case("a fifth positive", partial(losses, 32, positive_share=0.2)),
        ],
        gpu_headline=[Case("batch 32", partial(losses, 32), goal=5)],
        gpu_others=[Case("batch 8, 87,320 priors", partial(losses, 8, 87_320))],
    )
]
