"""The CPU kernels' shortcuts, on inputs that are large or awkward enough to take them."""

import pytest

from fastdet.models.priors import PriorLayout
from python_tests.ops.cpu import assert_always, cpu
from python_tests.ops.support import (
    NAN,
    random_truths,
    reference,
)


@pytest.mark.parametrize("threshold", [0, 0.05, 0.5, 1])
@pytest.mark.parametrize("spread", [1, 0.02, 0], ids=["apart", "alike", "identical"])
def test_pruned_matching_on_the_priors_of_ssd(threshold, spread):
    priors = PriorLayout().generate()
    priors[::500, 2], priors[7] = 0, NAN
    boxes, labels = random_truths(2, 20, classes=3)
    boxes = boxes[:, :1].lerp(boxes, spread)
    wanted = reference.match_priors(priors, boxes, labels, threshold)
    assert_always(lambda: cpu.match_priors(priors, boxes, labels, threshold), wanted)
