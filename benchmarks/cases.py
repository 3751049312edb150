"""How a family describes what is timed. `ops/mining.py` is a small example."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from benchmarks import inputs
from benchmarks.agreement import assert_agree
from benchmarks.implementation import Implementation


@dataclass(frozen=True, eq=False)
class Case:
    """One row of results.

    Attributes:
        generate: Returns the positional arguments, on the CPU.
        goal: The fastest peer's time over ours, or `goal_peer`'s.
        too_slow: The implementations that would take minutes. A few seconds a call are fine.
        ties: Peers choose differently among ties, so only the reference can confirm the result.
        options: Keyword arguments for every implementation, in place of the benchmark's.
        most_bytes: For a `memory` case, the limit on the peak beyond its inputs and outputs.
        warm_up: For a `memory` case, a tiny `generate`, whose call loads the code and starts the threads.
    """

    label: str
    generate: Callable[[], tuple]
    goal: float | None = None
    goal_peer: str | None = None
    too_slow: tuple[str, ...] = ()
    ties: bool = False
    options: dict | None = None
    most_bytes: float | None = None
    warm_up: Callable[[], tuple] | None = None
    dtype: torch.dtype = torch.float32
    layout: str = "contiguous"
    threads: int | None = None
    benchmark: "Benchmark | None" = None  # set by `Benchmark.cases`

    @property
    def name(self):
        return f"{self.benchmark.operator}: {self.label}"

    def arguments(self):
        arguments = tree_map_only(torch.Tensor, self._convert, tuple(self.generate()))
        if self.layout != "channels-first":
            return arguments
        count = self.benchmark.differentiable or len(arguments)
        return (*_channels_first(arguments[:count]), *arguments[count:])

    def _convert(self, tensor):
        """Priors stay in float32 beside halves, as in a model."""
        if not tensor.is_floating_point():
            return tensor
        if self.dtype.itemsize > 2 or tensor is not inputs.priors():
            tensor = tensor.to(self.dtype)
        return tensor.mT.contiguous().mT if self.layout == "permuted" and tensor.dim() > 1 else tensor


def _channels_first(arguments):
    """The first argument and those with its rows, as views of one convolution's output, such as `[B,4+C+1,N]`."""
    rows = arguments[0].shape[:-1]
    outputs = {
        place: value
        for place, value in enumerate(arguments)
        if isinstance(value, torch.Tensor) and value.is_floating_point() and value.shape[:-1] == rows
    }
    axis = int(len(rows) > 1)
    # The spare channel makes a lone output a slice too.
    joined = torch.cat([*outputs.values(), arguments[0][..., :1]], -1).movedim(-1, axis).contiguous().movedim(axis, -1)
    views = dict(zip(outputs, joined.split([*(value.shape[-1] for value in outputs.values()), 1], -1), strict=False))
    return [views.get(place, value) for place, value in enumerate(arguments)]


LAYOUTS = ("contiguous", "permuted", "channels-first")
FORMS = {
    "float64": {"dtype": torch.float64},
    "bfloat16": {"dtype": torch.bfloat16, "ties": True},
    **{layout: {"layout": layout} for layout in LAYOUTS},
    "1 thread": {"threads": 1},
}


@dataclass(frozen=True, eq=False)
class Benchmark:
    """One job: how fastdet and its peers do it, and on which inputs. An operator may have several.

    Attributes:
        operator: The name in `fastdet.ops`, with which each row's name starts.
        headline: The rows of the main table. Every peer runs, and the reference, eager and compiled.
        typical: A case that the sweep runs in each of `FORMS`.
        sweep: Other sizes and hostile inputs, on each instruction set, beside torchvision or else the reference.
        peers: By name, functions that take a case's arguments and options, convert them at no charge, and return an
            `Implementation`. One whose library is optional starts with `pytest.importorskip`.
        cpu_peers: The same, for those that cannot run on a GPU.
        function: What fastdet runs, if it is more than the operator. A whole loss, for example.
        differentiable: How many of the first arguments' gradients are part of the job. See `with_backward`.
        read: Turns the result of a job without gradients into the form that `check` compares.
        check: `check(got, wanted, slack)` asserts agreement. The slack is 0 among fastdet's backends.
        spot_check: `spot_check(result, *arguments, **options)` confirms a result where all others are too slow.
        compiled: Builds the compiled reference, as a peer does, if it has a better form than `compiled_reference`.
        ragged: The reference's shapes change from image to image, so it is compiled for any shape.
        waits_for_gpu: It cannot be captured in a CUDA graph.
    """

    operator: str
    headline: Sequence[Case]
    typical: Case | None = None
    sweep: Sequence[Case] = ()
    memory: Sequence[Case] = ()
    gpu_headline: Sequence[Case] = ()
    gpu_others: Sequence[Case] = ()
    peers: dict[str, Callable[..., Implementation]] = field(default_factory=dict)
    cpu_peers: dict[str, Callable[..., Implementation]] = field(default_factory=dict)
    options: dict = field(default_factory=dict)
    function: Callable[..., Any] | None = None
    differentiable: int = 0
    read: Callable[[Any], Any] = lambda result: result
    check: Callable[[Any, Any, float], None] = assert_agree
    spot_check: Callable[..., None] | None = None
    compiled: Callable[..., Implementation] | None = None
    ragged: bool = False
    waits_for_gpu: bool = False

    def cases(self, section):
        cases = list(getattr(self, section))
        if section == "sweep" and (base := self.typical):
            cases += [replace(base, label=f"{base.label}, {form}", **changes) for form, changes in FORMS.items()]
        return [
            replace(case, benchmark=self, options=self.options if case.options is None else case.options)
            for case in cases
        ]
