"""The benchmarks cover every operator, and time what they say. Nothing is timed here."""

from collections import Counter
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from benchmarks.hosts.clock import StepClock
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


def test_the_step_clock_charges_both_passes_of_each_part(monkeypatch):
    now = [0]
    monkeypatch.setattr("benchmarks.hosts.clock.time", SimpleNamespace(perf_counter=lambda: now[0]))

    def work(value, forward, backward):
        def spend(ticks, *_):
            now[0] += ticks

        spend(forward)
        result = 2 * value
        result.grad_fn.register_hook(partial(spend, backward))
        return result

    # As in Faster R-CNN, box work lies between two parts of the network.
    first, second = torch.nn.Identity(), torch.nn.Identity()
    first.forward = second.forward = lambda value: work(value, 1000, 2000)
    with StepClock([first, second]).running() as clock:
        proposals = work(first(torch.ones((), requires_grad=True)), 1, 2)
        loss = work(second(proposals), 10, 20) + work(proposals, 100, 200)
        clock.switch("network", loss)
        loss.backward()
    assert clock.seconds == {"network": 6000, "boxes": 333}
