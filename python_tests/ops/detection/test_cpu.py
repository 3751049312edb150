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


@pytest.mark.parametrize("columns", [2, 4, 7, 21])
@pytest.mark.parametrize("threshold", [1e-38, 1e-20, 0.01, 0.999])
def test_the_screen_on_logits_drops_no_score_near_the_threshold(threshold, columns):
    offsets, _, priors, *_ = ssd_case(1, 400, 1, 1)
    leads = torch.logit(torch.tensor(threshold, dtype=torch.float64)).float() + torch.linspace(-2e-3, 2e-3, 400)
    logits = torch.full((1, 400, columns), -INF)
    logits[..., 0], logits[0, torch.arange(400), 1 + torch.arange(400) % (columns - 1)] = 0, leads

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


@pytest.mark.parametrize("spread", [0.1, 3, 60])
@pytest.mark.parametrize("columns", [2, 4, 9, 81])
def test_bounds_on_softmax_scores_lose_none_of_the_best(dtype, columns, spread):
    offsets, logits, priors, *_ = ssd_case(1, 2500, 1, columns - 1, dtype)

    def best(count):
        return cpu.ssd_detect(offsets, logits * spread, priors, iou_threshold=1, max_detections=count).scores[0]

    every_score = best(2500 * columns)  # one band, which takes no notice of the bounds
    assert_always(lambda: best(40), every_score[:40])


@pytest.mark.parametrize("storage", [torch.float32, torch.float64, torch.float16], ids=str)
@pytest.mark.parametrize(("classes", "threshold"), [(3, 0.5), (80, 0.99), (80, 0.001), (300, 0.999)])
def test_a_channels_first_output_gives_the_detections_of_its_copy(storage, classes, threshold):
    outputs = torch.cat([clustered_boxes(4202, 300).view(2, -1, 4), torch.rand(2, 2101, classes)], dim=2).to(storage)
    outputs[:, ::7, 5] = torch.nan
    priors = ssd_case(1, 2101, 1, 1)[2]

    def detect(outputs):
        boxes, scores = outputs[..., :4], outputs[..., 4:]
        return [
            cpu.multiclass_nms(boxes, scores, score_threshold=threshold),
            cpu.ssd_detect(boxes, scores * 30, priors, score_threshold=threshold / 10),
        ]

    assert_always(lambda: detect(outputs.mT.contiguous().mT), detect(outputs))
