"""Seeded random shapes and hostile values, against the reference. `--cases N` runs N times as many."""

import pytest
import torch

import fastdet
from python_tests.ops.examples import Example
from python_tests.ops.random_cases import Case
from python_tests.ops.specs import all_specs, operators


@pytest.mark.parametrize("name", operators())
def test_agrees_with_the_reference(ops, request, threads, name):
    spec = all_specs()[name]
    for seed in range(ops.size(25, 5) * request.config.getoption("--cases")):
        print("seed", seed)
        threads(1 + seed % 3)
        case = Case(seed, ops.size(5000, 400), spec.exact)
        call = spec.random(case)
        got = [value.cpu() for value in Example(name, ops.device, call=call).step()]
        with fastdet.use_backend("reference"):
            wanted = Example(name, call=call).step()
        results = len(wanted) - spec.differentiable
        tolerance = 0 if spec.exact else 1e-9
        torch.testing.assert_close(got[:results], wanted[:results], rtol=tolerance, atol=tolerance, equal_nan=True)
        for ours, theirs in zip(got[results:], wanted[results:], strict=True):
            # A gradient is a long sum, whose rounding goes by its largest terms.
            largest = float(theirs.nan_to_num(0, 0, 0).abs().max()) if case.dtype is torch.float32 else 0
            torch.testing.assert_close(ours, theirs, rtol=1e-9, atol=1e-9 + 1e-4 * largest, equal_nan=True)
