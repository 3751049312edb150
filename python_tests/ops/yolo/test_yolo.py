import pytest
import torch

from python_tests.ops.support import NAN, assert_same, random_truths, reference, with_gradients, yolo_case


def around(x, y, size=0.25):
    return [x - size / 2, y - size / 2, x + size / 2, y + size / 2]


def test_a_centre_on_the_far_edge(ops, dtype):
    targets = ops.yolo_targets(torch.tensor([[around(1.0, 0.0)]], dtype=dtype), torch.tensor([[1]]), 2)
    assert targets[0, 0, 6].tolist() == [0, 1] + [1, 1, 0, 1.75, 1.75] * 2
    assert targets.any(3).sum() == 1


def test_the_first_truth_owns_its_cell(ops):
    ignored = [around(0.5, 0.5), around(0.5, 0.5, 0), around(0.5, NAN), around(1.01, 0.5), around(0.5, -0.01)]
    boxes = torch.tensor([[*ignored, around(0.5, 0.5), around(0.52, 0.52, 0.5)]])
    targets = ops.yolo_targets(boxes, torch.tensor([[-1, 1, 1, 1, 1, 0, 1]]), 2)
    assert targets[0, 3, 3].tolist() == [1, 0] + [1, 0.5, 0.5, 1.75, 1.75] * 2
    assert targets.any(3).sum() == 1


@pytest.mark.parametrize(
    ("truths", "classes", "size", "boxes_per_cell"), [(600, 3, 7, 2), (40, 300, 2, 1), (90, 1, 40, 3)]
)
def test_targets_equal_the_reference(ops, dtype, truths, classes, size, boxes_per_cell):
    arguments = *random_truths(2, truths, classes, dtype), classes, size, boxes_per_cell
    assert_same(ops.yolo_targets(*arguments), reference.yolo_targets(*arguments))


@pytest.mark.parametrize("label", [3, 2**40, -2])
def test_a_bad_label_turns_the_kernels_result_nan(ops, label):
    boxes, labels = (tensor.to(ops.device) for tensor in random_truths(2, 4, 3))
    labels[1, 2] = label
    targets = torch.ops.fastdet.yolo_targets(boxes, labels, 3, 7, 2)
    assert targets[0].isfinite().all()
    assert targets[1].isnan().all()
    assert sum(ops.yolo_loss(torch.rand_like(targets), targets, 3)).isnan()


def test_hand_computed_loss(ops, dtype):
    targets = torch.zeros(2, 2, 2, 12, dtype=dtype)
    predictions = targets.clone()
    # The truth is 0.25 x 0.25 of the image. The second box has half its height and lies inside it: IoU 0.5.
    targets[0, 1, 0] = torch.tensor([0, 1] + [1, 0.5, 0.5, 0.5, 0.5] * 2)
    root = 0.125**0.5
    predictions[0, 1, 0] = torch.tensor([0.25, 0.5, 0.4, 0.5, 0.5, 0.1, 0.1, 0.8, 0.5, 0.6, 0.5, root], dtype=dtype)
    predictions[1, 0, 1] = torch.tensor([9, 9, 0.2, 9, 9, 9, 9, -0.1, 9, 9, 9, 9], dtype=dtype)
    wanted = [5 * (0.1**2 + (0.5 - root) ** 2), 0.3**2, 0.5 * (0.4**2 + 0.2**2 + 0.1**2), 0.25**2 + 0.5**2]
    terms, (gradient,) = with_gradients(ops.yolo_loss, [predictions], targets, 2)
    assert terms == pytest.approx([term / 2 for term in wanted], rel=1e-5)
    cell = [4.5 * 0.25, 4.5 * -0.5, 3.5 * 0.5 * 0.4, 0, 0, 0, 0, 2.5 * 0.3, 0, 7.5 * 0.1, 0, 7.5 * (root - 0.5)]
    assert gradient[0, 1, 0].tolist() == pytest.approx(cell, rel=1e-5)
    assert gradient[1, 0, 1].nonzero().flatten().tolist() == [2, 7]


@pytest.mark.parametrize(
    ("first", "second", "responsible"),
    [
        ([0.5, 0.5, 0.4, 0.4], [0.5, 0.5, -0.4, -0.4], 0),
        ([9, 9, 0.1, 0.1], [5, 5, 0, -0.1], 1),
        ([5, 5, 0, 0],) * 2 + (0,),
    ],
)
def test_which_box_is_responsible(ops, first, second, responsible):
    targets = torch.tensor([1] + [1, 0.5, 0.5, 0.25, 0.25] * 2).view(1, 1, 1, 11)
    predictions = torch.tensor([1.0, 0.5, *first, 0.5, *second]).view(1, 1, 1, 11)
    terms, (gradient,) = with_gradients(ops.yolo_loss, [predictions], targets, 1)
    assert sum(terms).isfinite()
    assert gradient.isfinite().all()
    assert gradient[..., 1:].view(2, 5)[:, 1:].any(1).tolist() == [responsible == 0, responsible == 1]


def test_gradcheck_of_the_terms_that_hold_nothing_constant(ops):
    predictions, targets = yolo_case(2, 2, 2, 3, torch.float64)

    def terms(predictions):
        localization, _, *others = ops.yolo_loss(predictions, targets, 3)
        return localization, *others

    assert torch.autograd.gradcheck(terms, predictions.requires_grad_(), fast_mode=True)


@pytest.mark.parametrize(
    ("batch", "size", "boxes_per_cell", "classes"), [(64, 7, 2, 20), (3, 5, 7, 300), (300, 13, 1, 1)]
)
def test_loss_agrees_with_the_reference(ops, dtype, batch, size, boxes_per_cell, classes):
    predictions, targets = yolo_case(ops.size(batch, batch // 20 + 2), size, boxes_per_cell, classes, dtype)
    got, again, wanted = (
        with_gradients(backend.yolo_loss, [predictions], targets, classes, coord_weight=2.1, noobj_weight=0.3)
        for backend in (ops, ops, reference)
    )
    torch.testing.assert_close(got, wanted, rtol=1e-5 if dtype == torch.float32 else 1e-12, atol=1e-7)
    assert_same(got, again)


def test_targets_turned_into_predictions_give_back_the_boxes(ops):
    boxes = torch.tensor([[around(0.2, 0.3), around(0.9, 0.3, 0.1), [0.1, 0.5, 0.8, 0.9]]])
    predictions = ops.yolo_targets(boxes, torch.tensor([[2, 0, 1]]), 3)
    sizes = predictions[..., 3:].unflatten(3, (2, 5))[..., 3:]
    sizes.copy_((sizes / 7).sqrt())
    found = ops.yolo_detect(predictions, 3, max_detections=3)
    torch.testing.assert_close(found.boxes, boxes)
    assert found.labels.tolist() == [[2, 0, 1]]
    assert found.indices.tolist() == [[(2 * 7 + 1) * 2, (2 * 7 + 6) * 2, (4 * 7 + 3) * 2]]


@pytest.mark.parametrize("options", [{}, {"top_k": 9, "class_agnostic": True}, {"score_threshold": -1}])
def test_detection_agrees_with_the_reference(ops, dtype, options):
    predictions, _ = yolo_case(ops.size(9, 2), 7, 2, ops.size(20, 6), dtype)
    predictions[0, 0, :, -5] = NAN
    got, wanted = (backend.yolo_detect(predictions, ops.size(20, 6), **options) for backend in (ops, reference))
    torch.testing.assert_close(got, wanted)


@pytest.mark.parametrize("slot", [0, 1])
def test_a_nan_box_shows_in_the_loss_when_no_box_overlaps(ops, slot):
    targets = ops.yolo_targets(torch.tensor([[[0.2, 0.2, 0.6, 0.6]]]), torch.tensor([[0]]), 1, 1)
    predictions = torch.tensor([[[[1.0, *[0.5, 5, 5, 0.1, 0.1] * 2]]]])
    predictions[..., 2 + 5 * slot] = torch.nan
    assert ops.yolo_loss(predictions, targets, 1).localization.isnan()
