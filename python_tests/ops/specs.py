"""What the generic tests know about each operator. Each family's `spec.py` has a dict `SPECS`, by public name."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple


class Call(NamedTuple):
    arguments: tuple
    options: dict


def call(*arguments, **options):
    return Call(arguments, options)


class Sizes(NamedTuple):
    batch: int = 2
    rows: int = 70  # boxes, priors or queries in an image
    truths: int = 5
    classes: int = 3


@dataclass(frozen=True)
class Spec:
    """
    Attributes:
        example: A valid float32 call for `Sizes`, any of which may be 0 or large. Its values are fresh each time.
        random: A call with hostile values, from a `random_cases.Case`. It must agree with the reference.
        oracle: The result of an example in float64, by plain loops or another library.
        other_kernels: Options for the example that make it launch other kernels.
        form_of: The public function, if this is a second form of one. Its key in `SPECS` is then any other name.
        differentiable: How many of the first arguments take a gradient.
        twice_differentiable: Otherwise a second derivative must raise.
        refuses_gradient: Its result is not a constant, yet asking for a first derivative must raise.
        exact: Every backend gives the same bits.
        fixed_shape: The result's shape does not depend on the values.
        scripts: It works in `torch.jit.script`.
        onnx: It exports to ONNX.
        integers: The floating-point arguments that take integers too, and the reverse.
        free_axes: By argument of the registered operators, the axes that no other argument pins down.
        any_shape: For an argument whose every shape is valid, the argument that must then have the same.
        bad_values: An argument's name, a value for it in the default example, and the error.
    """

    example: Callable[[Sizes], Call]
    random: Callable[[Any], Call]
    oracle: Callable[..., Any]
    other_kernels: tuple[dict[str, Any], ...] = ()
    form_of: str | None = None
    differentiable: int = 0
    twice_differentiable: bool = False
    refuses_gradient: bool = False
    exact: bool = False
    fixed_shape: bool = True
    scripts: bool = False
    onnx: bool = False
    integers: tuple[str, ...] = ()
    free_axes: dict[str, list[int]] = field(default_factory=dict)
    any_shape: dict[str, str] = field(default_factory=dict)
    bad_values: list[tuple[str, Any, type]] = field(default_factory=list)


@cache
def all_specs():
    families = sorted(path.parent.name for path in Path(__file__).parent.glob("*/spec.py"))
    modules = [import_module(f"python_tests.ops.{family}.spec") for family in families]
    return {name: spec for module in modules for name, spec in module.SPECS.items()}


def operators(**wanted):
    """The names of the operators whose specs have these flags."""
    return [
        name
        for name, spec in all_specs().items()
        if all(bool(getattr(spec, flag)) == value for flag, value in wanted.items())
    ]
