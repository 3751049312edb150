"""YOLOv1's detection in standard ONNX operators."""

from torch import Tensor

from fastdet.ops.detection.onnx import multiclass_nms
from fastdet.ops.detection.reference import DetectionTensors, Options
from fastdet.ops.yolo.reference import yolo_candidates


def yolo_detect(predictions: Tensor, num_classes: int, *options: *Options) -> DetectionTensors:
    boxes, scores = yolo_candidates(predictions, num_classes)
    return multiclass_nms(boxes, scores, *options)
