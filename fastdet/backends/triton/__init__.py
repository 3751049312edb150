"""The Triton backend: fast GPU kernels that need no CUDA toolkit. It mirrors the reference backend's functions."""

from fastdet.backends.triton.coding import decode_boxes, encode_boxes
from fastdet.backends.triton.detection import multiclass_nms, ssd_detect, yolo_detect
from fastdet.backends.triton.iou import box_iou
from fastdet.backends.triton.matching import match_priors
from fastdet.backends.triton.mining import mine_hard_negatives
from fastdet.backends.triton.multibox import multibox_loss, multibox_loss_backward
from fastdet.backends.triton.nms import nms
from fastdet.backends.triton.yolo import yolo_loss, yolo_loss_backward, yolo_targets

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
    "yolo_detect",
    "yolo_loss",
    "yolo_loss_backward",
    "yolo_targets",
]
