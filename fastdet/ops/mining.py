"""Hard-negative mining."""

from torch import Tensor

from fastdet.ops._checks import MASKS, check_beside, compute_dtype, constant, number, shape_of, wrong_shape
from fastdet.ops._dispatch import define

_mine = define(
    "mine_hard_negatives(Tensor loss, Tensor positive, float ratio) -> Tensor",
    lambda loss, positive, ratio: positive.new_empty(positive.shape),
)


def mine_hard_negatives(loss: Tensor, positive: Tensor, ratio: float = 3) -> Tensor:
    """A bool `[B,P]` of each image's `ratio * max(positives, 1)` non-positive priors with the highest `loss [B,P]`.

    The count is rounded down, and all are picked if there are fewer. NaN ranks highest.

    >>> mine_hard_negatives(torch.tensor([[9.0, 1, 5, 5]]), torch.tensor([[True, False, False, False]]), ratio=1)
    tensor([[False, False,  True, False]])
    """
    shape = shape_of("loss", loss)
    if len(shape) != 2:
        raise wrong_shape("loss", shape, "B", "P")
    check_beside("positive", positive, shape, loss, MASKS)
    mined: Tensor = _mine(constant(loss, compute_dtype(loss)), positive.contiguous(), number("ratio", ratio, 0))
    return mined
