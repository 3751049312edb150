import math

import torch

from python_tests.ops.oracles import iou
from python_tests.ops.specs import Spec, call
from python_tests.ops.support import NAN, clustered_boxes


def example(size):
    boxes = clustered_boxes(size.rows, size.rows // 4 + 1)
    return call(boxes, torch.rand(size.rows), torch.randint(size.classes + 1, (size.rows,)))


def random(case):
    """Scores do not tie. Equal products of the same weights in another order would tie on one backend alone."""
    count = case.size(case.largest // 8)
    scores = torch.rand(count, dtype=case.dtype).where(torch.rand(count) > 0.05, case.choice([NAN, -1.0]))
    groups = torch.randint(case.size(count), (count,)) * case.choice([1, -(2**40)]) if case.random() < 0.5 else None
    options = {"method": case.choice(["gaussian", "linear"]), "sigma": case.choice([0.5, 0.05, 3])}
    options |= {"iou_threshold": case.threshold(), "score_threshold": case.choice([0.001, 0.2])}
    return call(case.boxes(count), scores, groups, **options)


def plain_loop(boxes, scores, idxs=None, method="gaussian", sigma=0.5, iou_threshold=0.3, score_threshold=0.001):
    corners, kept = boxes.double().numpy(), {}
    waiting = {row: score for row, score in enumerate(scores.tolist()) if score >= score_threshold}
    while waiting:
        best = max(waiting, key=waiting.get)
        kept[best] = waiting.pop(best)
        for row in [row for row in waiting if idxs is None or idxs[row] == idxs[best]]:
            overlap = float(iou(corners[best], corners[row]))
            if method == "gaussian":
                waiting[row] *= math.exp(-(overlap**2) / sigma)
            elif overlap >= iou_threshold:
                waiting[row] *= 1 - overlap
            if waiting[row] < score_threshold:
                del waiting[row]
    return torch.tensor(list(kept)), scores.new_tensor(list(kept.values()))


SPECS = {
    "soft_nms": Spec(
        example,
        random,
        plain_loop,
        fixed_shape=False,
        integers=("idxs",),
        bad_values=[("method", "hard", ValueError), ("sigma", 0, ValueError), ("score_threshold", -1, ValueError)],
    )
}
