"""The benchmarks cover every operator, and time what they say. Nothing is timed here."""

from collections import Counter

import pytest
import torch

from benchmarks.ops import all_benchmarks, all_cases
from python_tests.ops.specs import operators


def test_every_operator_has_a_headline_case_and_one_for_its_layouts():
    assert set(operators()) - {benchmark.operator for benchmark in all_benchmarks() if benchmark.headline} == set()
    assert set(operators()) - {benchmark.operator for benchmark in all_benchmarks() if benchmark.typical} == set()


@pytest.mark.parametrize("section", ["headline", "sweep", "memory", "gpu_headline", "gpu_others"])
def test_no_row_overwrites_another(section):
    assert [name for name, count in Counter(case.name for case in all_cases(section)).items() if count > 1] == []


def test_channels_first_inputs_are_views_of_one_output():
    cases = {case.name: case for case in all_cases("sweep")}
    boxes, scores = cases["multiclass_nms: 2 x 8,400 x 80, channels-first"].arguments()
    assert boxes.stride() == scores.stride() == (85 * 8400, 1, 8400)
    wanted = cases["multiclass_nms: 2 x 8,400 x 80, contiguous"].arguments()
    torch.testing.assert_close((boxes, scores), wanted, rtol=0, atol=0)
