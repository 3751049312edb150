import math

import pytest
import torch
from safetensors.torch import load_file

from python_tests.ops.focal.spec import by_torchvision
from python_tests.ops.support import INF, NAN, reference


def sums_and_gradient(loss, logits, *arguments, **options):
    logits = logits.detach().requires_grad_()
    sums = loss(logits, *arguments, **options)
    return sums.detach(), torch.autograd.grad(sums, logits, 1.5 + torch.arange(len(sums), dtype=sums.dtype))[0]


def test_hand_computed(ops):
    """The sigmoids are 3/4 and 1/2. The second anchor is ignored, so its NaN does not count."""
    logits = torch.tensor([[[math.log(3), 0], [NAN, INF]]])
    sums, gradient = sums_and_gradient(ops.focal_loss, logits, torch.tensor([[0, -2]]))
    assert sums.tolist() == pytest.approx([0.25 / 16 * math.log(4 / 3) + 0.75 / 4 * math.log(2)])
    slopes = [-0.25 / 16 * (1.5 * math.log(4 / 3) + 0.25), 0.75 / 4 * (math.log(2) + 0.5), 0, 0]
    assert (gradient / 1.5).flatten().tolist() == pytest.approx(slopes)


@pytest.mark.parametrize("settings", [{}, {"alpha": -1, "gamma": 0}, {"alpha": 0.6, "gamma": 1.5}], ids=str)
@pytest.mark.parametrize(("rows", "when_slow", "classes"), [(2500, 70, 91), (1100, 150, 1), (40, 3, 1203)])
def test_agrees_with_torchvision(ops, settings, rows, when_slow, classes):
    shape = 2, ops.size(rows, when_slow)
    logits, wanted = 3 * torch.randn(*shape, classes) - 3, torch.randint(-2, classes, shape)
    exact = sums_and_gradient(by_torchvision, logits.double(), wanted, **settings)
    for laid_out in (logits, logits.mT.contiguous().mT):
        got = sums_and_gradient(ops.focal_loss, laid_out, wanted, **settings)
        torch.testing.assert_close(got, exact, rtol=2e-5, atol=1e-12, check_dtype=False)


def test_a_trained_network(ops, real_data):
    logits = load_file(real_data / "ssd_heads.safetensors")["logits"][: ops.size(8, 1), -ops.size(8732, 900) :]
    classes = logits.roll(1, 1).argmax(2) - 1
    got = sums_and_gradient(ops.focal_loss, logits[..., 1:], classes)
    sums, gradient = sums_and_gradient(by_torchvision, logits[..., 1:].double(), classes)
    torch.testing.assert_close(got, (sums.float(), gradient.half()))


def test_gradcheck(ops):
    logits, classes = torch.randn(2, 5, 3, dtype=torch.float64, requires_grad=True), torch.randint(-2, 3, (2, 5))
    assert torch.autograd.gradcheck(lambda logits: ops.focal_loss(logits, classes, gamma=0.7), logits, fast_mode=True)


@pytest.mark.parametrize("gamma", [0, 0.01, 0.5, 2, 50])
def test_saturated_logits(ops, dtype, gamma):
    logits = torch.tensor([[[1e4, -1e4]], [[-1e4, 1e4]]], dtype=dtype)
    sums, gradient = sums_and_gradient(ops.focal_loss, logits, torch.zeros(2, 1, dtype=torch.int64), gamma=gamma)
    assert sums.tolist() == [0, 1e4]
    assert gradient.tolist() == [[[0, 0]], [[-0.25 * 2.5, 0.75 * 2.5]]]


def test_confident_negatives_keep_their_precision(ops):
    logits = torch.linspace(-25, -5, 20).view(20, 1, 1)
    wanted = 0.75 * logits.double().sigmoid() ** 2 * logits.double().exp().log1p()
    got = ops.focal_loss(logits, torch.full((20, 1), -1))
    torch.testing.assert_close(got.double(), wanted.flatten(), rtol=2e-5, atol=0)


def test_a_diverged_network_shows_in_its_image(ops):
    logits, classes = torch.randn(2, 99, 3), torch.full((2, 99), -1)
    logits[1, 77, 1] = NAN
    assert ops.focal_loss(logits, classes).isnan().tolist() == [False, True]


@pytest.mark.parametrize(("columns", "bad"), [(3, 3), (3, -3), (3, 2**32 - 1), (0, 0)])
def test_a_bad_class_turns_the_kernels_result_nan(ops, columns, bad):
    logits, classes = torch.randn(2, 40, columns, device=ops.device), torch.full((2, 40), -1, device=ops.device)
    classes[0, 17] = bad
    sums = torch.ops.fastdet.focal_loss(logits.requires_grad_(), classes, 0.25, 2.0)
    assert sums.isnan().tolist() == [True, False]
    (gradient,) = torch.autograd.grad(sums.sum(), logits)
    assert torch.equal(gradient.isnan(), (classes == bad)[..., None].expand_as(logits))


def test_many_half_precision_logits_lose_no_precision_in_the_sum(ops):
    logits, classes = torch.full((1, ops.size(120_000, 600), 20), -2.0).bfloat16(), torch.full((1, 1), -1)
    one = reference.focal_loss(logits[:, :1, :1].double(), classes)
    got = ops.focal_loss(logits, classes.expand(logits.shape[:2]))
    assert got.item() == pytest.approx(one.item() * logits.numel(), rel=2e-6)
