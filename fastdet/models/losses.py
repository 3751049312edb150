"""The loss operators as modules."""

from torch import Tensor, nn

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
