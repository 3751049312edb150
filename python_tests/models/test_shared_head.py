"""SSD with one head for all levels."""

import math

import pytest
import torch

from fastdet.errors import FastdetError
from fastdet.models import SSD300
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
