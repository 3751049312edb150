import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from fastdet.errors import FastdetError
from fastdet.models import PriorLayout


def squares(*sides):
    return torch.tensor([[0, 0, side / 300, side / 300] for side in sides])


def test_the_papers_priors_by_hand():
    priors = PriorLayout().generate() * 300
    root2, root3 = math.sqrt(2), math.sqrt(3)
    assert priors.shape == (8732, 4)
    expected = {
        0: (4, 4, 30, 30),
        1: (4, 4, math.sqrt(30 * 60), math.sqrt(30 * 60)),
        2: (4, 4, 30 * root2, 30 / root2),
        3: (4, 4, 30 / root2, 30 * root2),
        4: (12, 4, 30, 30),
        38 * 4: (4, 12, 30, 30),
        38 * 38 * 4 + 5: (8, 8, 60 / root3, 60 * root3),
        38 * 38 * 4 + 19 * 19 * 6 + 99 * 6: (300, 300, 111, 111),  # its centre, 304, is clamped
        8731: (150, 150, 264 / root2, 300),
    }
    assert_close(priors[list(expected)], torch.tensor(list(expected.values())))


def test_fitting_follows_small_objects_but_not_one_stray_box():
    assert PriorLayout().fitted_to(squares(1, *[15] * 20, *[80] * 79)).sizes[0] == 15
    assert PriorLayout().fitted_to(squares(100, 200)) == PriorLayout()
    assert PriorLayout().fitted_to(torch.empty(0, 4)) == PriorLayout()


def test_fitting_takes_padded_truths():
    padded = torch.stack([squares(20, 80, 0, 0), squares(90, 0, 0, 0)])
    assert PriorLayout().fitted_to(padded).sizes[0] == 20
    with pytest.raises(FastdetError, match=r"got \[4, 5\]"):
        PriorLayout().fitted_to(torch.ones(4, 5))


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.floats(0, 300), min_size=1))
def test_fitted_sizes_rise_to_the_same_largest(sides):
    sizes = PriorLayout().fitted_to(squares(*sides)).sizes
    assert list(sizes) == sorted(set(sizes))
    assert sizes[0] >= 10
    assert sizes[-1] == 315


@pytest.mark.parametrize(
    "change", [{"sizes": (30, 60)}, {"steps": (8, 16, 32, 64, 100, math.nan)}, {"ratios": [2] * 6}]
)
def test_a_bad_layout_is_refused(change):
    with pytest.raises(FastdetError, match="riors"):
        PriorLayout(**change)
