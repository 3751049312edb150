import pytest
import torch
import torchvision
from safetensors.torch import load_file

from python_tests.ops import oracles
from python_tests.ops.support import (
    INF,
    NAN,
    assert_same,
    clustered_boxes,
    disjoint_boxes,
    random_boxes,
    reference,
    ssd_case,
)


def pairs(found, image=0):
    count = found.counts[image]
    return list(zip(found.indices[image, :count].tolist(), found.labels[image, :count].tolist(), strict=True))


def test_hand_computed(ops, dtype):
    boxes = torch.tensor([[[0, 0, 10, 10], [0, 0, 10, 9], [20, 20, 30, 30], [0, 0, NAN, 9]]], dtype=dtype)
    scores = torch.tensor([[[0.5, 0.25], [0.75, NAN], [0.125, 0.75], [1, 1]]], dtype=dtype)
    found = ops.multiclass_nms(boxes, scores, score_threshold=0.125, max_detections=4)
    assert found.boxes.tolist() == [[[0, 0, 10, 9], [20, 20, 30, 30], [0, 0, 10, 10], [0, 0, 0, 0]]]
    assert [tensor.tolist() for tensor in found[1:]] == [[[0.75, 0.75, 0.25, 0]], [[0, 1, 1, -1]], [[1, 2, 0, -1]], [3]]
    assert pairs(ops.multiclass_nms(boxes, scores, class_agnostic=True)) == [(1, 0), (2, 1)]
    assert pairs(ops.multiclass_nms(boxes, scores, top_k=1)) == []
    assert pairs(ops.multiclass_nms(boxes, scores, top_k=2)) == [(1, 0), (2, 1)]
    assert found.to_dicts()[0]["labels"].tolist() == [0, 1, 1]


def test_a_crowd_loses_no_object(ops):
    boxes = disjoint_boxes(64).repeat_interleave(10, 0) + torch.rand(640, 4) * 0.05
    found = ops.multiclass_nms(boxes[None], torch.linspace(0.99, 0.5, 640)[None, :, None])
    assert pairs(found) == [(row, 0) for row in range(0, 640, 10)]


@pytest.mark.parametrize("class_agnostic", [False, True])
@pytest.mark.parametrize(("score_threshold", "top_k", "max_detections"), [(0.3, None, 30), (-INF, 7, 200), (0, 0, 5)])
def test_equals_the_plain_algorithm_with_ties(ops, dtype, class_agnostic, score_threshold, top_k, max_detections):
    boxes = (clustered_boxes(2 * 60, 8, dtype=dtype).view(2, 60, 4) * 99).round()
    scores = (torch.rand(2, 60, 3, dtype=dtype) * 10).round() / 10 - 0.2
    boxes[:, 5, 1] = INF
    options = {"score_threshold": score_threshold, "iou_threshold": 0.5, "top_k": top_k}
    options |= {"max_detections": max_detections, "class_agnostic": class_agnostic}
    found = ops.multiclass_nms(boxes, scores, **options)
    for image in range(2):
        assert pairs(found, image) == oracles.detect(boxes[image], scores[image], **options)


@pytest.mark.parametrize(("clusters", "max_detections"), [(3, 200), (400, 100), (400, 3000)])
def test_equals_torchvision(ops, clusters, max_detections):
    rows = ops.size(4000, 700)
    boxes, scores = clustered_boxes(rows, clusters), (torch.randperm(rows * 4).view(rows, 4) + 1) / (rows * 4)
    row, label = (scores > 0.01).nonzero().unbind(1)
    kept = torchvision.ops.boxes._batched_nms_vanilla(boxes[row], scores[row, label], label, 0.5)[:max_detections]
    found = ops.multiclass_nms(boxes[None], scores[None], iou_threshold=0.5, max_detections=max_detections)
    assert pairs(found) == list(zip(row[kept].tolist(), label[kept].tolist(), strict=True))


@pytest.mark.parametrize("top_k", [None, 200])
@pytest.mark.parametrize("scores", ["equal", "few levels", "one class leads", "sparse"])
def test_awkward_scores(ops, scores, top_k):
    shape = (2, ops.size(5000, 600), 5)
    scores = {
        "equal": torch.full(shape, 0.5),
        "few levels": torch.randint(4, shape) / 4,
        "one class leads": torch.rand(shape) / 2 + torch.tensor([0, 0, 0.5, 0, 0]),
        "sparse": torch.rand(shape) * (torch.rand(shape) < 0.02),
    }[scores]
    boxes = torch.stack([clustered_boxes(shape[1], 6), random_boxes(shape[1])])
    assert_same(ops.multiclass_nms(boxes, scores, top_k=top_k), reference.multiclass_nms(boxes, scores, top_k=top_k))


@pytest.mark.parametrize(("classes", "score_threshold"), [(1, 0.5), (20, 0.01), (20, -1), (80, 0.2), (1203, 0.05)])
def test_ssd_detect_is_softmax_decoding_and_nms(ops, dtype, classes, score_threshold):
    offsets, logits, priors, _, _ = ssd_case(2, ops.size(3000, 200) // (1 + classes // 300), 0, classes, dtype)
    logits[0, :3, 1] = torch.tensor([NAN, INF, -INF])
    logits[0, 3, 0] = -INF
    logits[1, 0, 1], offsets[1, 0, 0] = 15, NAN
    logits[1, 1] += 1000
    options = {"score_threshold": score_threshold, "max_detections": 40}
    boxes = reference.decode_boxes(offsets, priors, (0.2, 0.1))
    wanted = reference.multiclass_nms(boxes, logits.softmax(2)[..., 1:], **options)
    torch.testing.assert_close(ops.ssd_detect(offsets, logits, priors, variances=(0.2, 0.1), **options), wanted)


@pytest.mark.parametrize("top_k", [None, 200])
def test_a_trained_network(ops, real_data, top_k):
    heads = load_file(real_data / "ssd_heads.safetensors")
    images = ops.size(8, 1)
    inputs = heads["offsets"][:images].double(), heads["logits"][:images].double(), heads["priors"]
    found, wanted = ops.ssd_detect(*inputs, top_k=top_k), reference.ssd_detect(*inputs, top_k=top_k)
    # Half-precision logits give exact ties, which rounding may put in either order.
    assert all(sorted(pairs(found, image)) == sorted(pairs(wanted, image)) for image in range(images))
    torch.testing.assert_close(found.scores, wanted.scores)
