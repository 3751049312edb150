"""1 - GIoU, 1 - DIoU and 1 - CIoU of paired boxes, and their gradients."""

from torch import Tensor

from fastdet.ops.core.elementwise import reference_backward, reference_loss
from fastdet.ops.core.iou_variants import Epsilons, IouPair


def box_iou_loss(boxes1: Tensor, boxes2: Tensor, reduction: int, kind: int, eps: float, alpha_eps: float) -> Tensor:
    epsilons = Epsilons(eps, eps, alpha_eps)
    return reference_loss(lambda a, b: 1 - IouPair(kind, a, b, epsilons).value, boxes1, boxes2, reduction)


def box_iou_loss_backward(
    upstream: Tensor,
    boxes1: Tensor,
    boxes2: Tensor,
    for_second: bool,
    reduction: int,
    kind: int,
    eps: float,
    alpha_eps: float,
) -> tuple[Tensor, Tensor]:
    epsilons = Epsilons(eps, eps, alpha_eps)

    def gradients(a: Tensor, b: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        return IouPair(kind, a, b, epsilons).gradient(-weights), IouPair(kind, b, a, epsilons).gradient(-weights)

    return reference_backward(gradients, 4, upstream, boxes1, boxes2, for_second, reduction)
