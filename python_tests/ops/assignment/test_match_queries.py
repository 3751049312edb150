from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from python_tests.ops.support import INF, NAN, assert_same, random_boxes, random_truths, reference, to_priors

LEFT, MIDDLE, RIGHT = [0.0, 0, 0.2, 0.2], [0.1, 0, 0.3, 0.2], [0.8, 0, 1, 0.2]


def match(ops, predicted, boxes, logits=None, labels=None, **options):
    tensors = logits or [[0.0]] * len(predicted), predicted, boxes, labels or [0] * len(boxes)
    return ops.match_queries(*[torch.tensor([value]) for value in tensors], **options)[0].tolist()


def centred(boxes):
    return to_priors(boxes.view(-1, 4)).view_as(boxes)


def test_the_weights_trade_the_class_against_the_box(ops):
    # Against LEFT, MIDDLE has an L1 of 0.1 and a GIoU of 1/3, which cost 0.5 + 4/3. Its probability is 0.5 higher.
    scene = [LEFT, MIDDLE], [LEFT], [[0.0, 0], [50, 0]]
    assert match(ops, *scene, class_cost="softmax", class_weight=3.66) == [0]
    assert match(ops, *scene, class_cost="softmax", class_weight=3.67) == [1]
    # The focal cost falls from 0.125 log(0.5) to 0.75 log(1e-8), by 13.729.
    assert match(ops, *scene, class_weight=0.1335) == [0]
    assert match(ops, *scene, class_weight=0.1336) == [1]


def test_padding_in_any_position_and_more_truths_than_queries(ops):
    boxes = [[NAN] * 4, MIDDLE, LEFT, RIGHT, LEFT]
    assert match(ops, [RIGHT, LEFT], boxes, labels=[-1, 0, -1, 0, 0]) == [-1, -1, -1, 0, 1]
    assert match(ops, [RIGHT, LEFT], boxes, labels=[-1, 0, -1, 0, -1]) == [-1, 1, -1, 0, -1]
    assert match(ops, [RIGHT, LEFT], boxes, labels=[-1] * 5) == [-1] * 5


def test_empty_and_inverted_truths_get_queries(ops):
    point = [0.9, 0.1, 0.9, 0.1]
    assert match(ops, [LEFT, point, MIDDLE], [point, [0.02, 0, 0.01, 0.2]], giou_weight=0) == [1, 0]
    assert match(ops, [LEFT, point], [point]) == [1]


@pytest.mark.parametrize("class_cost", ["focal", "softmax"])
def test_a_diverged_query_is_a_last_resort(ops, class_cost):
    predicted, logits = [LEFT, [INF, 0, 1, 1], RIGHT], [[NAN], [0.0], [0.0]]
    assert match(ops, predicted, [LEFT], logits, class_cost=class_cost) == [2]
    assert match(ops, predicted, [LEFT, RIGHT, MIDDLE], logits, class_cost=class_cost) == [0, 2, 1]


@pytest.mark.parametrize("gamma", [0, 0.5, 2])
def test_saturated_logits_have_finite_costs(ops, gamma):
    assert match(ops, [LEFT] * 4, [LEFT] * 3, [[NAN], [-INF], [1e4], [-1e4]], gamma=gamma) == [2, 1, 3]


def test_a_bad_label_that_cannot_raise_is_a_last_resort(ops):
    tensors = (
        torch.zeros(1, 2, 1),
        torch.tensor([[LEFT, RIGHT]]),
        torch.tensor([[LEFT] * 3]),
        torch.tensor([[9, -9, 0]]),
    )
    rows = torch.ops.fastdet.match_queries(*[x.to(ops.device) for x in tensors], False, True, 2.0, 5.0, 2.0, 0.25, 2.0)
    assert rows.tolist() == [[1, -1, 0]]


def test_leading_dimensions_are_matched_apart_in_any_layout(ops):
    logits, predicted, truths = torch.randn(2, 2, 2, 9, 3), random_boxes(2, 2, 2, 9), random_truths(2, 3, 3)
    logits, predicted = logits.transpose(0, 2), predicted.transpose(0, 2)
    got = ops.match_queries(logits, predicted, *truths, class_cost="softmax")
    for index in [(0, 0), (0, 1), (1, 0), (1, 1)]:
        assert_same(got[index], reference.match_queries(logits[index], predicted[index], *truths, class_cost="softmax"))


def test_both_formats_give_one_answer(ops):
    logits, predicted, (boxes, labels) = torch.randn(1, 30, 3), random_boxes(1, 30), random_truths(1, 9, 3)
    got = ops.match_queries(logits, centred(predicted), centred(boxes), labels, fmt="cxcywh")
    assert_same(got, ops.match_queries(logits, predicted, boxes, labels))


def host_matcher(model, weights, class_cost, alpha=0.25, gamma=2.0):
    pytest.importorskip("transformers")
    if model == "DETR":
        return import_module("transformers.loss.loss_for_object_detection").HungarianMatcher(*weights)
    if model == "Deformable and Conditional DETR":
        return import_module("transformers.loss.loss_deformable_detr").DeformableDetrHungarianMatcher(*weights)
    config = dict(zip(("matcher_class_cost", "matcher_bbox_cost", "matcher_giou_cost"), weights, strict=True))
    config |= {"use_focal_loss": class_cost == "focal", "matcher_alpha": alpha, "matcher_gamma": gamma}
    module = import_module("transformers.loss.loss_d_fine" if model == "D-FINE" else "transformers.loss.loss_rt_detr")
    return module.RTDetrHungarianMatcher(SimpleNamespace(**config))


def assert_as_host(ops, model, weights, options, logits, predicted, boxes, labels):
    targets = [{"boxes": own[ids >= 0], "class_labels": ids[ids >= 0]} for own, ids in zip(boxes, labels, strict=True)]
    pairs = host_matcher(model, weights, **options)({"logits": logits, "pred_boxes": predicted}, targets)
    wanted = torch.full_like(labels, -1)
    for image, (queries, truths) in enumerate(pairs):
        wanted[image, (labels[image] >= 0).nonzero()[truths, 0]] = queries
    options = options | dict(zip(("class_weight", "l1_weight", "giou_weight"), weights, strict=True))
    assert_same(ops.match_queries(logits, predicted, boxes, labels, fmt="cxcywh", **options), wanted)


@pytest.mark.parametrize(
    ("model", "weights", "options"),
    [
        ("DETR", (1, 5, 2), {"class_cost": "softmax"}),
        ("Deformable and Conditional DETR", (2, 5, 2), {"class_cost": "focal"}),
        ("RT-DETR", (2, 5, 2), {"class_cost": "focal"}),
        ("RT-DETR", (4, 0, 1), {"class_cost": "softmax"}),
        ("D-FINE", (1.5, 3, 0.5), {"class_cost": "focal", "alpha": 0.6, "gamma": 1.5}),
        ("D-FINE", (0, 1, 3), {"class_cost": "focal", "gamma": 0}),
    ],
)
def test_equals_the_matchers_of_transformers(ops, model, weights, options):
    for batch, queries, truths in ops.size([(3, 100, 40), (2, 17, 50)], [(1, 40, 8), (1, 4, 12)]):
        boxes, labels = random_truths(batch, truths, 11)
        outputs = 2 * torch.randn(batch, queries, 11), centred(random_boxes(batch, queries))
        assert_as_host(ops, model, weights, options, *outputs, centred(boxes), labels)


def test_an_untrained_network_whose_queries_are_nearly_alike(ops):
    queries, truths = ops.size((100, 40), (20, 8))
    boxes, labels = random_truths(1, truths, 5, torch.float64)
    logits = torch.randn(1, queries, 1) + 0.01 * torch.randn(1, queries, 5)
    predicted = (0.3 * torch.randn(1, queries, 4) - torch.tensor([0, 0, 1, 1])).sigmoid()
    tensors = logits.double(), predicted.double(), centred(boxes), labels
    assert_as_host(ops, "RT-DETR", (2, 5, 2), {"class_cost": "focal"}, *tensors)


def test_a_trained_network(ops, real_data):
    """SSD's most confident priors stand for queries, and its jittered detections for truths."""
    heads, images = load_file(real_data / "ssd_heads.safetensors"), ops.size(8, 1)
    offsets, logits = heads["offsets"][:images].double(), heads["logits"][:images].double()
    found = reference.ssd_detect(offsets, logits, heads["priors"], score_threshold=0.3, max_detections=ops.size(30, 8))
    best = logits.softmax(-1)[..., 0].topk(300, largest=False).indices[..., None]
    predicted = reference.decode_boxes(offsets, heads["priors"]).take_along_dim(best, 1)
    boxes = centred(found.boxes) * (1 + 0.03 * torch.randn_like(found.boxes))
    tensors = logits.take_along_dim(best, 1).roll(-1, -1), centred(predicted), boxes, found.labels
    assert_as_host(ops, "DETR", (1, 5, 2), {"class_cost": "softmax"}, *tensors)
