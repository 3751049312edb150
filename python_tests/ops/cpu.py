"""For the tests that aim at the CPU kernels alone."""

from fastdet import _native
from python_tests.ops.support import BackendOps, assert_same

cpu = BackendOps("cpu")


def on_every_instruction_set(function):
    results = []
    for name in reversed(_native.instruction_sets()):  # ends on the default
        _native.use_instruction_set(name)
        results.append(function())
    return results


def assert_always(function, wanted):
    for got in on_every_instruction_set(function):
        assert_same(got, wanted)
