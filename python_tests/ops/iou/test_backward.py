from types import SimpleNamespace

import pytest
import torch
import torchvision

import fastdet
from fastdet.ops.core.iou_variants import PLAIN
from python_tests.ops.iou.spec import VARIANTS
from python_tests.ops.support import random_boxes

each_kind = pytest.mark.parametrize("name", ["box_iou", *VARIANTS])
UPSTREAMS = {
    "contiguous": lambda values: values,
    "transposed": lambda values: values.mT.contiguous().mT,
    "one number": lambda values: values[:1, :1, :1].expand_as(values),
    "one for each row": lambda values: values[..., :1].expand_as(values),
    "one for each column": lambda values: values[:, :1].expand_as(values),
}


def gradients(module, name, first, second, upstream):
    boxes = first.clone().requires_grad_(), second.clone().requires_grad_()
    return torch.autograd.grad(getattr(module, name)(*boxes), boxes, upstream)


def assert_as_torchvision(ops, name, first, second, upstream):
    got, wanted = (gradients(module, name, first, second, upstream) for module in (ops, torchvision.ops))
    torch.testing.assert_close(got, wanted, rtol=1e-9, atol=1e-9)


@each_kind
@pytest.mark.parametrize("shape", [(2, 35, 130), (1, 530, 3)], ids=str)
def test_equals_torchvision(ops, name, shape):
    first, second = (random_boxes(shape[0], count, dtype=torch.float64) for count in shape[1:])
    assert_as_torchvision(ops, name, first, second, torch.randn(shape, dtype=torch.float64))


@pytest.mark.parametrize("layout", UPSTREAMS)
def test_any_layout_of_the_upstream_gradient(ops, layout):
    shape = ops.size((2, 270, 530), (2, 33, 130))
    first, second = (random_boxes(2, count, dtype=torch.float64) for count in shape[1:])
    assert_as_torchvision(ops, "box_iou", first, second, UPSTREAMS[layout](torch.randn(shape, dtype=torch.float64)))


@pytest.mark.parametrize("ops", ["triton"], indirect=True)
def test_triton_pieces_that_are_wider_than_a_tile(ops, monkeypatch):
    monkeypatch.setattr("fastdet.ops.iou.triton_backward.MOST_PIECES_ALONG_SHORTER_SIDE", SimpleNamespace(value=1))
    first, second = random_boxes(130, dtype=torch.float64), random_boxes(300, dtype=torch.float64)
    assert_as_torchvision(ops, "box_iou", first, second, torch.randn(130, 300, dtype=torch.float64))


@pytest.mark.parametrize("ops", ["cpu-avx2", "cuda"], indirect=True)
def test_native_pieces_that_are_wider_than_a_tile(ops):
    first, second = random_boxes(8300, dtype=torch.float64), random_boxes(8400, dtype=torch.float64)
    upstream = torch.randn(8400, dtype=torch.float64).expand(8300, -1)
    arguments = upstream[0].to(ops.device).expand_as(upstream), first.to(ops.device), second.to(ops.device)
    by_first, by_second = (gradient.cpu() for gradient in torch.ops.fastdet.box_iou_backward(*arguments, PLAIN, 0))
    wanted_first = gradients(torchvision.ops, "box_iou", first[::500], second, upstream[::500])[0]
    wanted_second = gradients(torchvision.ops, "box_iou", first, second[::500], upstream[:, ::500])[1]
    torch.testing.assert_close((by_first[::500], by_second[::500]), (wanted_first, wanted_second))


@each_kind
def test_shared_edges_and_broadcasting(ops, name):
    first = torch.tensor([[0, 0, 10, 10]], dtype=torch.float64)
    second = torch.tensor([[[0, 0, 10, 6], [0, 3, 14, 10]], [[0, 0, 10, 10], [20, 0, 22, 10]]], dtype=torch.float64)
    assert_as_torchvision(ops, name, first, second, torch.randn(2, 1, 2, dtype=torch.float64))


@pytest.mark.parametrize("name", ["box_iou", *VARIANTS[:2]])  # CIoU's gradient holds alpha constant
def test_first_and_second_derivatives(ops, name):
    boxes = [random_boxes(2, count, largest=0.7, dtype=torch.float64).requires_grad_() for count in (3, 4)]
    assert torch.autograd.gradcheck(getattr(ops, name), boxes, fast_mode=True)
    assert torch.autograd.gradgradcheck(getattr(ops, name), boxes, fast_mode=True)


@each_kind
def test_the_second_derivative_is_torchvisions(name):
    boxes = [random_boxes(count, largest=0.7, dtype=torch.float64).requires_grad_() for count in (5, 6)]

    def curvature(module):
        slopes = torch.autograd.grad(getattr(module, name)(*boxes).square().sum(), boxes, create_graph=True)
        return torch.autograd.grad(torch.cat(slopes).square().sum(), boxes)

    torch.testing.assert_close(curvature(fastdet.ops), curvature(torchvision.ops))


def test_a_vectorized_jacobian():
    first, second = random_boxes(3, largest=0.7), random_boxes(4, largest=0.7)
    got, wanted = (
        torch.autograd.functional.jacobian(module.box_iou, (first, second), vectorize=True)
        for module in (fastdet.ops, torchvision.ops)
    )
    torch.testing.assert_close(got, wanted)
