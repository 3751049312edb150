import pytest
import torch
import torchvision
from safetensors.torch import load_file

from python_tests.ops.iou_loss.spec import LOSSES, REDUCTIONS
from python_tests.ops.support import INF, NAN, assert_same, random_boxes, reference

each_loss = pytest.mark.parametrize("name", LOSSES)


def step(module, name, first, second, *settings):
    """The loss, and the gradients of a sum that weights its elements differently."""
    boxes = first.clone().requires_grad_(), second.clone().requires_grad_()
    loss = getattr(module, name)(*boxes, *settings)
    weights = torch.linspace(0.5, 2, loss.numel(), dtype=loss.dtype).view(loss.shape)
    return loss.detach(), *torch.autograd.grad(loss, boxes, weights)


def assert_as_torchvision(ops, name, *arguments):
    torch.testing.assert_close(step(ops, name, *arguments), step(torchvision.ops, name, *arguments))


def test_hand_computed(ops, dtype):
    first, second = torch.tensor([[0, 0, 2, 2], [6, -1, 8, 3]], dtype=dtype)
    # The loss is 2 - union / hull, for a union of 12 in a hull of 8 by 4. The first box sets only the hull's left edge.
    loss, gradient, _ = step(ops, "generalized_box_iou_loss", first, second, "sum", 0)
    assert loss == 2 - 12 / 32
    assert_same(gradient / 0.5, torch.tensor([2 / 32 - 12 / 32 / 8, 2 / 32, -2 / 32, -2 / 32], dtype=dtype))


@each_loss
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_equals_torchvision_for_inverted_boxes_and_shared_edges_too(ops, name, reduction):
    first, second = random_boxes(2, ops.size(5000, 300), largest=0.6, dtype=torch.float64)
    first[::7] = first[::7, [2, 1, 0, 3]]
    first[1::7, 1], first[2::7] = second[1::7, 1], second[2::7]
    assert_as_torchvision(ops, name, first, second, reduction, 0.01)


@each_loss
def test_a_trained_networks_boxes(ops, name, real_data):
    heads = load_file(real_data / "ssd_heads.safetensors")
    boxes = reference.decode_boxes(heads["offsets"][:2, :: ops.size(1, 30)], heads["priors"][:: ops.size(1, 30)])
    torch.testing.assert_close(step(ops, name, *boxes), step(torchvision.ops, name, *boxes), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("shapes", [((3, 5), (5,)), ((3, 5), (3, 1)), ((5,), ()), ((), ())], ids=str)
def test_broadcasting(ops, shapes):
    first, second = (random_boxes(*shape, largest=0.6, dtype=torch.float64) for shape in shapes)
    assert_as_torchvision(ops, LOSSES[0], first, second)
    torch.testing.assert_close(ops.generalized_box_iou_loss(second, first), ops.generalized_box_iou_loss(first, second))


def test_integer_boxes_and_no_boxes(ops):
    first, second = (random_boxes(2, 9, largest=0.6) * 999).long()
    wanted = torchvision.ops.complete_box_iou_loss(first, second)
    torch.testing.assert_close(ops.complete_box_iou_loss(first, second), wanted)
    assert ops.complete_box_iou_loss(torch.empty(0), torch.empty(0), "mean") == 0


@each_loss
@pytest.mark.parametrize("eps", [0, 1e-7])
def test_empty_identical_and_disjoint_boxes_stay_finite(ops, name, eps):
    boxes = torch.tensor([[5.0, 5, 5, 5], [5, 0, 5, 9], [0, 5, 9, 5], [0, 0, 9, 9], [20, 20, 21, 22], [9, 9, 1, 1]])
    loss, *gradients = step(ops, name, boxes[:, None], boxes, "none", eps)
    torch.testing.assert_close(loss.diagonal()[:5], torch.tensor([1.0, 1, 1, 0, 0]))
    assert all(values.isfinite().all() for values in (loss, *gradients))


@each_loss
@pytest.mark.parametrize("value", [NAN, INF, -INF])
def test_a_diverged_box_gives_nan(ops, name, value):
    first, second = random_boxes(2, 5)
    first[:4].fill_diagonal_(value)
    loss, gradient, _ = step(ops, name, first, second)
    assert loss.isnan().tolist() == gradient.isnan().all(1).tolist() == [True] * 4 + [False]


@pytest.mark.parametrize("name", LOSSES[:2])  # CIoU's gradient holds alpha constant
def test_gradcheck(ops, name):
    boxes = [random_boxes(9, largest=0.6, dtype=torch.float64).requires_grad_() for _ in range(2)]
    assert torch.autograd.gradcheck(getattr(ops, name), boxes, fast_mode=True)


def test_one_gradient_alone_from_an_expanded_upstream(ops):
    first, second = random_boxes(2, 3, 90, largest=0.6)
    wanted = step(ops, LOSSES[2], first, second, "sum")[1] / 0.5
    assert_same(torch.autograd.grad(ops.complete_box_iou_loss(first.requires_grad_(), second).sum(), first)[0], wanted)
