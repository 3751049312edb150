"""SSD with one head for all levels, and the loss that the default recipe trains it with."""

import math

import pytest
import torch

from fastdet.errors import FastdetError
from fastdet.models import SSD300, IoUAwareLoss
from python_tests.models.small import TIMM_BACKBONE


@pytest.mark.parametrize("size", [(64, 64), (75, 131), (640, 384), (64, 1000)])
def test_every_level_has_the_same_priors_in_steps_and_the_last_suits_large_objects(size):
    with torch.device("meta"):
        model = SSD300(1, TIMM_BACKBONE, input_size=size, shared_head=True)
        assert model(torch.zeros(2, 3, size[1], size[0])).offsets.shape == (2, len(model.priors), 4)
    layout = model.prior_layout
    assert len(model.heads) == 1
    assert layout.sizes[:-1] == tuple(3 * step for step in layout.steps)
    assert math.sqrt(2) * layout.sizes[-2] > 0.75 * max(size)


def test_refusals():
    with pytest.raises(FastdetError, match="needs a timm backbone"):
        SSD300(1, shared_head=True)
    with pytest.raises(FastdetError, match="as many ratios on every level"):
        SSD300(1, TIMM_BACKBONE, input_size=64, shared_head=True, priors={"ratios": [[2], [2, 3], [2]]})


PRIORS = torch.tensor([[0.2, 0.2, 0.2, 0.2], [0.7, 0.7, 0.2, 0.2], [0.7, 0.2, 0.2, 0.2]])
LOGITS = torch.tensor([[[1.0, 1, 2], [1, 2, 1], [8, 1, 1]]]).log()


def test_the_iou_aware_loss_by_hand():
    """Prior 0 covers 0.8 of the truth and gives its class 1/2. Prior 1 is the hardest negative."""
    boxes, labels = torch.tensor([[[0.1, 0.1, 0.3, 0.35], [0, 0, 0, 0]]]), torch.tensor([[1, -1]])
    terms = IoUAwareLoss(ratio=1)(torch.zeros(1, 3, 4), LOGITS, PRIORS, boxes, labels)
    assert float(terms.localization) == pytest.approx(4 * 0.2, abs=1e-4)
    assert float(terms.confidence) == pytest.approx(0.8 * math.log(2) + 0.2 * math.log(4) + math.log(4), abs=1e-4)


@pytest.mark.parametrize("truths", [0, 1])
def test_an_image_without_objects_teaches_only_the_background(truths):
    offsets = torch.zeros(1, 3, 4, requires_grad=True)
    terms = IoUAwareLoss(ratio=2)(offsets, LOGITS, PRIORS, torch.zeros(1, truths, 4), torch.full((1, truths), -1))
    sum(terms).backward()
    assert terms.confidence.item() == pytest.approx(2 * math.log(4))
    assert terms.localization == 0
    assert not offsets.grad.any()


@pytest.mark.parametrize("broken", range(2))
def test_a_diverged_network_shows(broken):
    outputs = [torch.zeros(1, 3, 4), LOGITS.clone()]
    outputs[broken][0, 2, 0] = math.nan
    assert sum(IoUAwareLoss()(*outputs, PRIORS, torch.tensor([[[0.1, 0.1, 0.3, 0.3]]]), torch.tensor([[0]]))).isnan()
