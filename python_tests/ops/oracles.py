"""The contract again as plain loops over numpy scalars, sharing nothing with any backend."""

import numpy as np


def iou(a, b):
    if not (np.isfinite(a).all() and np.isfinite(b).all()):
        return 0
    zero = a.dtype.type(0)
    shared = max(min(a[2], b[2]) - max(a[0], b[0]), zero) * max(min(a[3], b[3]) - max(a[1], b[1]), zero)
    first, second = (max(box[2] - box[0], zero) * max(box[3] - box[1], zero) for box in (a, b))
    union = (first + second) - shared
    return shared / union if union > 0 else 0


def detect(boxes, scores, score_threshold, iou_threshold, top_k, max_detections, class_agnostic):
    """One image's detections as (row, class) pairs."""
    boxes, scores = boxes.numpy(), scores.numpy()
    passing = zip(*np.nonzero(scores > scores.dtype.type(score_threshold)), strict=True)
    seen, kept = [0] * scores.shape[1], []
    for row, label in sorted(passing, key=lambda pair: (-scores[pair], pair)):
        seen[label] += 1
        if (top_k is not None and seen[label] > top_k) or not np.isfinite(boxes[row]).all():
            continue
        rivals = (other for other, other_label in kept if class_agnostic or other_label == label)
        if not any(iou(boxes[other], boxes[row]) > boxes.dtype.type(iou_threshold) for other in rivals):
            kept.append((row, label))
    return kept[:max_detections]
