"""One module for each operator family, with its inputs, peers and cases in a list `BENCHMARKS`."""

from functools import cache
from importlib import import_module
from pkgutil import iter_modules


@cache
def all_benchmarks():
    modules = [import_module(f"{__name__}.{module.name}") for module in iter_modules(__path__)]
    return [benchmark for module in modules for benchmark in module.BENCHMARKS]


def all_cases(section):
    """Every benchmark's `headline`, `sweep`, `gpu_headline`, `gpu_others` or `memory`."""
    return [case for benchmark in all_benchmarks() for case in benchmark.cases(section)]
