"""fastdet's own implementations of a case."""

from contextlib import contextmanager
from functools import partial
from importlib import import_module
from unittest import mock

import pytest
import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

import fastdet
from benchmarks.implementation import Implementation, with_backward
from fastdet.backends import selection

UNCUT = " without top_k"


def public(benchmark, *arguments, **options):
    """The public call, on whichever backend is in force when it runs."""
    function = benchmark.function or getattr(fastdet.ops, benchmark.operator)
    if count := benchmark.differentiable:
        constants = arguments[count:]
        return with_backward(lambda *inputs: function(*inputs, *constants, **options), *arguments[:count])
    return Implementation(partial(function, *arguments, **options), benchmark.read)


def answer(case, backend, arguments, options):
    with fastdet.use_backend(backend):
        implementation = public(case.benchmark, *arguments, **options)
        return implementation.read(implementation.call())


def variants(case, name):
    """The peers cut each class to `top_k` and fastdet by default does not, so it is timed both ways."""
    return [name, name + UNCUT] if "top_k" in case.options else [name]


def options_of(case, name):
    return {key: value for key, value in case.options.items() if key != "top_k" or not name.endswith(UNCUT)}


@contextmanager
def compiled_reference(benchmark, *arguments, **options):
    """Yields the public call with each reference function under `torch.compile`, or skips the test.

    A job with gradients has dense parts that gain by themselves, so it may break into several graphs.
    """
    if not benchmark.ragged:  # whose graphs serve the next case too
        torch.compiler.reset()
    if benchmark.compiled:
        yield benchmark.compiled(*arguments, **options)
        return

    def kernel(family, name):
        function = getattr(import_module(f"{family}.reference"), name)
        function = torch.compile(
            function, fullgraph=not (benchmark.differentiable or benchmark.ragged), dynamic=benchmark.ragged
        )
        return selection._on_dense_constants(function)

    backend = f"compiled reference of {id(benchmark)}"  # operators remember their kernels by the backend's name
    loaders = {backend: lambda: selection.Backend(kernel, None)}
    with mock.patch.dict(selection.LOADERS, loaders), fastdet.use_backend(backend):
        implementation = public(benchmark, *arguments, **options)
        try:
            implementation.call()
        except (torch._dynamo.exc.TorchDynamoException, GuardOnDataDependentSymNode) as error:
            pytest.skip(f"the reference does not compile: {str(error).splitlines()[0]}")
        yield implementation
