import pytest
import torch
from torch.testing import assert_close

from fastdet.errors import FastdetError
from fastdet.models import SSD300, PriorLayout
from fastdet.models.layers import L2Norm
from python_tests.models.small import TIMM_BACKBONE, random_images


def test_the_default_is_the_papers_network():
    with torch.device("meta"):
        model = SSD300(20)
    assert sum(parameter.numel() for parameter in model.parameters()) == 26_285_486  # ssd.pytorch's count
    assert model.prior_layout == PriorLayout()


@pytest.mark.parametrize(("stride", "convolutions"), [(0, 0), (1, 2), (2, 4), (4, 7), (8, 10)])
def test_vgg_freezes_whole_stages(stride, convolutions):
    with torch.device("meta"):
        model = SSD300(1)
    model.freeze(stride)
    assert sum(not parameter.requires_grad for parameter in model.parameters()) == 2 * convolutions


def test_l2norm_by_hand_in_float32():
    features = torch.tensor([[3.0, 0.0], [4.0, 0.0]], dtype=torch.bfloat16).view(1, 2, 1, 2).requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        scaled = L2Norm(2)(features)
    assert_close(scaled.reshape(2, 2), torch.tensor([[12.0, 0.0], [16.0, 0.0]]))
    scaled.sum().backward()
    assert features.grad.isfinite().all()


def test_priors_can_be_changed_by_field():
    model = SSD300(2, TIMM_BACKBONE, priors={"ratios": [[]] * 6})
    cells = 38**2 + 19**2 + 10**2 + 5**2 + 3**2 + 1
    assert model(random_images(model)).logits.shape == (2, 2 * cells, 3)
    assert model.priors.shape == (2 * cells, 4)
    with pytest.raises(FastdetError, match="maps"):
        SSD300(2, TIMM_BACKBONE, priors={"maps": (38, 19, 10, 5, 3, 2)})


def test_fitted_priors_make_small_truths_representable():
    model = SSD300(1, TIMM_BACKBONE)
    boxes = torch.tensor([[[95.0, 95, 105, 105], [50, 50, 150, 150], [0, 0, 0, 0]]]) / 300
    labels = torch.tensor([[0, 0, -1]])
    assert model.unrepresentable(boxes, labels) == 1
    assert model.unrepresentable(boxes[:, :0], labels[:, :0]) == 0
    model.fit_priors(boxes[0, :2])
    assert model.unrepresentable(boxes, labels) == 0
