"""Hard-negative mining. As the smallest family, it is the one to copy for a new operator."""

from torch import Tensor

from fastdet.ops.core.checks import MASKS, check_beside, in_compute_dtype, number, shape_with
from fastdet.ops.core.dispatch import Operator
from fastdet.ops.core.vmap import Batched

__all__ = ["mine_hard_negatives"]


def _prepare(loss: Tensor, positive: Tensor, ratio: float) -> tuple[Tensor, Tensor, float]:
    check_beside("positive", positive, shape_with("loss", loss, ("B", "P")), loss, MASKS)
    return in_compute_dtype(loss), positive, number("ratio", ratio, 0)


_mine_hard_negatives = Operator(
    __name__,
    "mine_hard_negatives(Tensor loss, Tensor positive, float ratio) -> Tensor",
    _prepare,
    fake=lambda loss, positive, ratio: positive.new_empty(positive.shape),
    batched=Batched(("loss", "positive")),
)


def mine_hard_negatives(loss: Tensor, positive: Tensor, ratio: float = 3) -> Tensor:
    """Picks each image's non-positive priors with the highest loss, as in SSD (Liu et al. 2016, arXiv:1512.02325).

    Args:
        loss: `[B,P]`. NaN ranks highest, so a diverged network shows in the loss.
        positive: bool `[B,P]`.
        ratio: An image gets `ratio * max(positives, 1)` negatives, rounded down, or all if it has fewer. So an
            image without objects still teaches.

    Returns:
        bool `[B,P]`.

    >>> mine_hard_negatives(torch.tensor([[9.0, 1, 5, 5]]), torch.tensor([[True, False, False, False]]), ratio=1)
    tensor([[False, False,  True, False]])
    """
    mined: Tensor = _mine_hard_negatives.call(loss, positive, ratio)
    return mined
