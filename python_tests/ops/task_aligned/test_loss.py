"""Cases worked by hand, and finite differences."""

import math

import pytest
import torch

from python_tests.ops.examples import Example
from python_tests.ops.specs import Sizes
from python_tests.ops.support import INF, NAN, with_gradients

LOG_2 = math.log(2)


def one_point(ops, distances, logits, box, **options):
    """The terms for a point at (100, 100) with stride 10, and a truth of class 0."""
    outputs = torch.tensor(distances).float().view(1, 1, -1), torch.tensor([[logits]]).float()
    others = torch.full((1, 2), 100.0), torch.tensor([10.0]), torch.tensor([[box]]).float(), torch.tensor([[0]])
    terms, gradients = with_gradients(ops.task_aligned_loss, outputs, *others, **options)
    return [float(term) for term in terms], [gradient.flatten().tolist() for gradient in gradients]


def near(values):
    return pytest.approx(values, rel=1e-4, abs=1e-5)


def test_one_bin_has_the_absolute_error(ops):
    # The prediction has a quarter of the truth's area, so the target is 0.25. Each side is one stride short.
    box = [80, 80, 120, 120]
    terms, (by_distances, by_logits) = one_point(ops, [1] * 4, [0, 0], box)
    assert terms == near([0.25 * 0.75, 2 * LOG_2, 0.25])
    # The terms are weighted by 1.5, 2.5 and 3.5. Moving a side out adds 2 / 16 to the IoU.
    assert by_distances == near([-0.25 * (1.5 * 2 / 16 + 3.5 / 4)] * 4)
    assert by_logits == near([2.5 * 0.25, 2.5 * 0.5])
    assert one_point(ops, [1] * 4, [0, 0], box, image_size=(200, 400))[0][2] == near(0.25 * (10 / 400 + 10 / 200) / 2)


def test_class_weights_apply_to_positives_and_negatives(ops):
    terms, (_, by_logits) = one_point(ops, [2] * 4, [2, 0], [80, 80, 120, 120], class_weights=torch.tensor([3, 0.5]))
    assert terms == near([0, 3 * math.log(1 + math.exp(-2)) + 0.5 * LOG_2, 0])
    assert by_logits == near([2.5 * 3 * -1 / (1 + math.exp(2)), 2.5 * 0.5 * 0.5])


def test_a_true_distance_is_shared_between_its_two_bins(ops):
    # The mean of these bins is 1.25, as is the true distance.
    side = [math.log(0.25), math.log(0.25), math.log(0.5)]
    terms, _ = one_point(ops, side * 4, [0], [87.5, 87.5, 112.5, 112.5])
    assert terms == near([0, LOG_2, 0.75 * 2 * LOG_2 + 0.25 * LOG_2])


def test_a_true_distance_is_clamped_to_the_bins(ops):
    side = [math.log(0.25), math.log(0.25), math.log(0.5)]
    first_bin, last_bins = 2 * LOG_2, 0.01 * 2 * LOG_2 + 0.99 * LOG_2
    # With a logit of 1, the cross-entropy is log(1 + e) less the target.
    (_, entropy, distance), _ = one_point(ops, side * 4, [1], [101, 70, 105, 130], beta=1)
    target = math.log(1 + math.e) - entropy
    assert target > 0.05
    assert distance == near(target * (first_bin + 2 * LOG_2 + 2 * last_bins) / 4)


def test_saturated_outputs_stay_finite(ops):
    terms, gradients = one_point(ops, [-INF, 0, 1e4, -1e4] * 4, [1e4, -1e4, 1e4], [90, 90, 110, 110])
    assert terms == near([0.25 * 0.75, 0.75e4 + 1e4, 0.25 * 1e4])
    assert gradients == [near([0, -3.5 / 16, 3.5 / 16, 0] * 4), near([2.5 * 0.75, 0, 2.5])]


@pytest.mark.parametrize("bins", [1, 4])
@pytest.mark.parametrize(("distance", "logit"), [(NAN, 0), (INF, 0), (1, NAN)])
def test_a_diverged_network_gives_nan(ops, bins, distance, logit):
    terms, _ = one_point(ops, [distance] + [1] * (4 * bins - 1), [logit], [80, 80, 120, 120])
    assert all(map(math.isnan, terms))


@pytest.mark.parametrize("logit", [-30, 0, 0.01, 30])
def test_many_classes_neither_overflow_nor_lose_tiny_terms(ops, logit):
    terms, _ = one_point(ops, [1] * 4, [logit] * 200, [0, 0, 0, 0])
    assert terms[1] == pytest.approx(200 * math.log1p(math.exp(logit)), rel=1e-5, abs=0)


def test_without_truths_only_the_scores_learn(ops):
    terms, gradients = one_point(ops, [1] * 8, [0, 0, 0], [0, 0, 0, 0])
    assert (terms, gradients) == (near([0, 3 * LOG_2, 0]), [[0] * 8, near([1.25] * 3)])


def test_a_bad_label_gives_nan_where_it_cannot_raise(ops):
    *tensors, labels, weights = Example("task_aligned_loss", ops.device, Sizes(truths=1)).tensors
    labels[1] = 3
    results = torch.ops.fastdet.task_aligned_loss(*tensors, labels, weights, 0, 0, 10, None, 0.5, 6, 0, 0, 1e-9)
    assert all(term.isnan() for term in results[:3])


@pytest.mark.parametrize("ops", ["cpu-baseline", "triton", "cuda", "emulated"], indirect=True)
def test_slices_of_a_channels_first_output_get_channels_first_gradients(ops):
    _, _, points, strides, boxes, labels, _ = Example("task_aligned_loss", sizes=Sizes(truths=1)).tensors
    outputs = torch.randn(2, 8 + 3, 70, device=ops.device).mT.split([8, 3], dim=2)
    _, gradients = with_gradients(ops.task_aligned_loss, outputs, points, strides, boxes, labels)
    assert all(gradient.mT.is_contiguous() for gradient in gradients)


@pytest.mark.parametrize("bins", [1, 3])
def test_gradcheck(ops, bins):
    """Finite differences move what the gradient holds constant, so this case keeps all of it still.

    With exponents of 0, one truth's points have equal targets, which the divisor cancels in the box and distance
    terms. CIoU's alpha has no effect where the aspect ratios are equal.
    """
    points = torch.tensor([[9.0, 12], [11, 10], [12, 9], [40, 40]], dtype=torch.float64)
    others = points, torch.full((4,), 8.0), torch.tensor([[[2.0, 2, 20, 20]]]), torch.tensor([[1]])
    left_and_right = 1 + 0.2 * torch.rand(1, 4, 2, bins, dtype=torch.float64)
    distances, logits = left_and_right[:, :, [0, 1, 1, 0]].flatten(2), torch.randn(1, 4, 2, dtype=torch.float64)

    def terms(distances, logits):
        return ops.task_aligned_loss(distances, logits, *others, alpha=0, beta=0, class_weights=torch.tensor([2, 0.5]))

    assert terms(distances, logits).box > 0
    check = torch.autograd.gradcheck
    assert check(lambda x: terms(x, logits)[::2], distances.clone().requires_grad_(), fast_mode=ops.slow)
    assert check(lambda x: terms(distances, x)[1], logits.clone().requires_grad_(), fast_mode=ops.slow)
