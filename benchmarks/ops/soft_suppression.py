from functools import partial

import cv2
import torch

from benchmarks import spot_checks
from benchmarks.cases import Benchmark, Case
from benchmarks.implementation import Implementation
from benchmarks.ops.suppression import nms_inputs


def boxes_and_scores(count, arrangement="clustered"):
    """Whole pixels, because OpenCV takes no others."""
    boxes, scores, _ = nms_inputs(count, arrangement)
    return boxes.round(), scores


def opencv_soft_nms(boxes, scores, method="gaussian"):
    rectangles, scores = (
        torch.cat([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]], dim=1).int().numpy(),
        scores.float().numpy(),
    )
    kind = getattr(cv2.dnn, f"SOFT_NMSMETHOD_SOFTNMS_{method.upper()}")
    return Implementation(
        lambda: cv2.dnn.softNMSBoxes(rectangles, scores, 0.001, 0.3, 0, 0.5, kind),
        lambda kept: (torch.tensor(kept[1]).long(), torch.tensor(kept[0])),
    )


def assert_score_alike(got, wanted, slack):
    """Rounding can swap two nearly equal scores, and so change those of their neighbours."""
    ours, theirs = (dict(zip(indices.tolist(), scores.tolist(), strict=True)) for indices, scores in (wanted, got))
    differing = [row for row in ours | theirs if abs(ours.get(row, 0) - theirs.get(row, 0)) > 1e-5]
    assert len(differing) <= max(slack, 0.001) * len(ours)


def case(count, arrangement="clustered", method="gaussian", **settings):
    label = f"{count:,} {arrangement}, {method}"
    return Case(label, partial(boxes_and_scores, count, arrangement), options={"method": method}, **settings)


BENCHMARKS = [
    Benchmark(
        "soft_nms",
        cpu_peers={"OpenCV": opencv_soft_nms},
        check=assert_score_alike,
        spot_check=spot_checks.gaussian_decay,
        waits_for_gpu=True,
        headline=[case(5000, goal=30), case(5000, "sparse", "linear", goal=30)],
        typical=Case("1,000", partial(boxes_and_scores, 1000)),
        sweep=[
            *(case(count) for count in (1, 100)),
            *(case(2000, kind) for kind in ("few objects", "dense", "identical", "giant among tiny", "thin strips")),
            *(case(count, "sparse", too_slow=("reference",)) for count in (5000, 50_000, 500_000)),
        ],
        gpu_headline=[case(5000)],
    )
]
