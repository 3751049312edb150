import numpy as np
import torch

from python_tests.ops.oracles import iou
from python_tests.ops.specs import Spec, call
from python_tests.ops.support import random_priors, random_truths, to_priors


def match(priors, boxes, labels, threshold):
    """One image's matches."""
    priors, boxes = priors.numpy(), boxes.numpy()
    corners = np.concatenate([priors[:, :2] - priors[:, 2:] / 2, priors[:, :2] + priors[:, 2:] / 2], axis=1)
    real = [g for g, box in enumerate(boxes) if labels[g] >= 0 and np.isfinite(box).all() and (box[2:] > box[:2]).all()]
    pairs = sorted((-iou(boxes[g], corner), g, p) for g in real for p, corner in enumerate(corners))
    matches = {}
    for negated, truth, prior in pairs:
        if negated < 0 and prior not in matches and truth not in matches.values():
            matches[prior] = truth
    for negated, truth, prior in pairs:
        if -negated >= boxes.dtype.type(threshold):
            matches.setdefault(prior, truth)
    return [matches.get(prior, -1) for prior in range(len(priors))]


SPECS = {
    "match_priors": Spec(
        example=lambda size: call(random_priors(size.rows), *random_truths(size.batch, size.truths, size.classes)),
        random=lambda case: call(to_priors(case.boxes(case.size())), *case.truths(case.size(4), 3), case.threshold()),
        oracle=lambda priors, *truths: torch.tensor(
            [match(priors, *image, 0.5) for image in zip(*truths, strict=True)]
        ),
        exact=True,
        free_axes={"priors": [0]},
        bad_values=[("iou_threshold", -0.1, ValueError)],
    )
}
