import torch
from torchvision.models.detection._utils import Matcher
from torchvision.ops import box_iou

from python_tests.ops.specs import Spec, call
from python_tests.ops.support import random_boxes, random_truths


def random(case):
    low, high = sorted([case.threshold(), case.threshold()])
    return call(case.boxes(case.size()), *case.truths(case.size(4), 3), high, low, case.random() < 0.7)


def by_torchvision(anchors, boxes, labels, high=0.5, low=0.4, rescue=True):
    """Without the truths that overlap nothing, which would rescue every anchor there."""
    matches = torch.full((len(boxes), len(anchors)), -1)
    for image, ious in enumerate(box_iou(boxes, anchors)):
        columns = ((labels[image] >= 0) & ious.any(1)).nonzero()[:, 0]
        if len(columns):
            found = Matcher(high, low, rescue)(ious[columns])
            matches[image] = columns[found.clamp(min=0)].where(found >= 0, found)
    return matches


SPECS = {
    "match_anchors": Spec(
        example=lambda size: call(random_boxes(size.rows), *random_truths(size.batch, size.truths, size.classes)),
        random=random,
        oracle=by_torchvision,
        exact=True,
        free_axes={"anchors": [0]},
        bad_values=[("high", 50, ValueError), ("low", 0.6, ValueError)],
    )
}
