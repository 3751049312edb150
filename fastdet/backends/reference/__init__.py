"""The pure-PyTorch backend. It runs on any device and is the specification of the others.

Every backend offers these functions under these names. Arguments arrive checked, contiguous and in the compute dtype,
except that `offsets`, `logits` and class `scores` may stay in half precision.
"""

from fastdet.backends.reference.coding import decode_boxes, encode_boxes
from fastdet.backends.reference.detection import multiclass_nms, ssd_detect, yolo_candidates, yolo_detect
from fastdet.backends.reference.iou import box_iou
from fastdet.backends.reference.matching import match_priors
from fastdet.backends.reference.mining import mine_hard_negatives
from fastdet.backends.reference.multibox import multibox_loss, multibox_loss_backward
from fastdet.backends.reference.nms import nms
from fastdet.backends.reference.yolo import yolo_loss, yolo_loss_backward, yolo_targets

__all__ = [
    "box_iou",
    "decode_boxes",
    "encode_boxes",
    "match_priors",
    "mine_hard_negatives",
    "multibox_loss",
    "multibox_loss_backward",
    "multiclass_nms",
    "nms",
    "ssd_detect",
    "yolo_candidates",
    "yolo_detect",
    "yolo_loss",
    "yolo_loss_backward",
    "yolo_targets",
]
