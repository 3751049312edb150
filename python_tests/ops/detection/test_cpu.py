"""The CPU kernels' shortcuts, on inputs that are large or awkward enough to take them."""

import pytest
import torch

from python_tests.ops.cpu import assert_always, cpu
from python_tests.ops.support import (
    INF,
    clustered_boxes,
    reference,
    ssd_case,
)


@pytest.mark.parametrize("levels", [1, 7, 10**6])
@pytest.mark.parametrize("options", [{}, {"top_k": 700}, {"class_agnostic": True, "max_detections": 30}], ids=str)
def test_detection_goes_through_every_band(levels, options):
    """So few boxes survive that the image never fills, however many scores tie at the edges of the bands."""
    boxes, scores = clustered_boxes(1500, 5)[None], (torch.rand(1, 1500, 2) * levels).ceil() / levels
    assert_always(
        lambda: cpu.multiclass_nms(boxes, scores, **options), reference.multiclass_nms(boxes, scores, **options)
    )


@pytest.mark.parametrize("threshold", [1e-38, 1e-20, 0.01, 0.999])
def test_the_screen_on_logits_drops_no_score_near_the_threshold(threshold):
    offsets, _, priors, *_ = ssd_case(1, 400, 1, 1)
    leads = torch.logit(torch.tensor(threshold, dtype=torch.float64)).float() + torch.linspace(-2e-3, 2e-3, 400)
    logits = torch.stack([torch.zeros(400), leads], dim=1)[None]

    def scores(score_threshold):
        found = cpu.ssd_detect(
            offsets, logits, priors, score_threshold=score_threshold, iou_threshold=1, max_detections=400
        )
        return found.to_dicts()[0]["scores"]

    unscreened = scores(-1.0)
    assert 100 < (unscreened > threshold).sum() < 300
    assert_always(lambda: scores(threshold), unscreened[unscreened > threshold])


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=str)
def test_every_half_is_read_exactly(half):
    scores = torch.arange(-(2**15), 2**15).to(torch.int16).view(half).view(1, -1, 32)
    wanted = scores[scores > -INF].float().sort(descending=True).values
    options = {"score_threshold": -INF, "max_detections": len(wanted)}
    assert_always(lambda: cpu.multiclass_nms(torch.zeros(1, 2048, 4), scores, **options).scores[0], wanted)
