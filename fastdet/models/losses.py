"""The detectors' losses, as modules."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fastdet import ops


class MultiBoxLoss(nn.Module):
    """SSD's loss: `fastdet.ops.multibox_loss` with its options bound."""

    def __init__(self, iou_threshold: float = 0.5, ratio: int = 3, variances: tuple[float, float] = (0.1, 0.2)) -> None:
        super().__init__()
        self.iou_threshold = iou_threshold
        self.ratio = ratio
        self.variances = variances

    def forward(
        self, offsets: Tensor, logits: Tensor, priors: Tensor, boxes: Tensor, labels: Tensor
    ) -> ops.MultiBoxTerms:
        """The named pair `(localization, confidence)`."""
        return ops.multibox_loss(
            offsets,
            logits,
            priors,
            boxes,
            labels,
            iou_threshold=self.iou_threshold,
            ratio=self.ratio,
            variances=self.variances,
        )


class IoUAwareLoss(MultiBoxLoss):
    """SSD's matching and mining, with a GIoU loss for the boxes and a box's GIoU as the target of its class.

    So a score also says how well its box fits, and NMS keeps the best-placed box of an object.
    """

    _BOX_WEIGHT = 4.0

    def forward(
        self, offsets: Tensor, logits: Tensor, priors: Tensor, boxes: Tensor, labels: Tensor
    ) -> ops.MultiBoxTerms:
        """The named pair `(localization, confidence)`."""
        # Every prior is computed and then masked, as picking out the positives would wait for a GPU.
        matches = ops.match_priors(priors, boxes, labels, self.iou_threshold)
        is_positive, columns = matches >= 0, matches + 1  # column 0 stands for the background
        truths = F.pad(boxes, (0, 0, 1, 0)).take_along_dim(columns[..., None], dim=1)
        classes = F.pad(labels + 1, (1, 0)).gather(1, columns)
        predicted = ops.decode_boxes(offsets.to(priors.dtype), priors, self.variances)
        box_losses = ops.generalized_box_iou_loss(predicted, truths)
        quality = (1 - box_losses.detach()).clamp(min=0) * is_positive

        losses = -logits.log_softmax(dim=2, dtype=priors.dtype)
        as_background, as_class = losses[..., 0], losses.gather(2, classes[..., None])[..., 0]
        is_counted = is_positive | ops.mine_hard_negatives(as_background.detach(), is_positive, self.ratio)
        count = is_positive.sum().clamp(min=1)
        return ops.MultiBoxTerms(
            self._BOX_WEIGHT * (box_losses * is_positive).sum() / count,
            (torch.lerp(as_background, as_class, quality) * is_counted).sum() / count,
        )


class YoloLoss(nn.Module):
    """YOLOv1's loss: `fastdet.ops.yolo_loss` with its options bound."""

    def __init__(self, num_classes: int, coord_weight: float = 5.0, noobj_weight: float = 0.5) -> None:
        super().__init__()
        self.num_classes = num_classes
        self.coord_weight = coord_weight
        self.noobj_weight = noobj_weight

    def forward(self, predictions: Tensor, targets: Tensor) -> ops.YoloTerms:
        """The named `(localization, object, no_object, classification)`, for targets from `ops.yolo_targets`."""
        return ops.yolo_loss(
            predictions, targets, self.num_classes, coord_weight=self.coord_weight, noobj_weight=self.noobj_weight
        )
