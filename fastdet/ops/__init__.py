"""Box operators for object detection.

Boxes are `x1, y1, x2, y2` and priors are `cx, cy, w, h`. Ground truth is padded: `boxes [B,G,4]` and int64
`labels [B,G]`, where -1 marks padding. Half precision is computed in float32. Ties go to the lower index.
"""

from fastdet.ops.coding import decode_boxes, encode_boxes
from fastdet.ops.detection import Detections, multiclass_nms, ssd_detect, yolo_detect
from fastdet.ops.iou import box_iou
from fastdet.ops.matching import match_priors, pad_targets
from fastdet.ops.mining import mine_hard_negatives
from fastdet.ops.multibox import MultiBoxTerms, multibox_loss
from fastdet.ops.suppression import batched_nms, nms
from fastdet.ops.yolo import YoloTerms, yolo_loss, yolo_targets

__all__ = [
    "Detections",
    "MultiBoxTerms",
    "YoloTerms",
    "batched_nms",
    "box_iou",
    "decode_boxes",
    "encode_boxes",
    "match_priors",
    "mine_hard_negatives",
    "multibox_loss",
    "multiclass_nms",
    "nms",
    "pad_targets",
    "ssd_detect",
    "yolo_detect",
    "yolo_loss",
    "yolo_targets",
]
