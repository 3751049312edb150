"""How an operator reaches its kernel.

Each operator is registered as `torch.ops.fastdet.<name>`, with a fake kernel and its gradient. That is what
`torch.compile` and `torch.export` record, and it picks the backend when it runs. Eager calls go straight to the
backend's kernel, because a trip through Python and the dispatcher would cost more than a small problem does.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.utils._pytree import _register_namedtuple

from fastdet.backends import native
from fastdet.backends.selection import find_kernel, forced_backend

_public = torch.library.Library("fastdet", "DEF")  # type: ignore[no-untyped-call]
_native = torch.library.Library(native.NAMESPACE, "DEF")  # type: ignore[no-untyped-call]


class Gradient(NamedTuple):
    """A derivative in the form that `torch.library.register_autograd` takes."""

    save: Callable[..., None]
    backward: Callable[..., Any]


def save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    """Keep the tensors as `ctx.saved_tensors` and the other arguments as `ctx.settings`."""
    ctx.save_for_backward(*[value for value in inputs if isinstance(value, Tensor)])
    ctx.settings = [value for value in inputs if not isinstance(value, Tensor)]


def _refuse_second_derivative(ctx: Any, *gradients: Tensor) -> None:
    raise NotImplementedError("fastdet's fused losses have no second derivative")


# Without this, differentiating a fused gradient would silently give zero.
NO_DERIVATIVE = Gradient(lambda ctx, inputs, output: None, _refuse_second_derivative)


def make_exportable(result_type: type) -> None:
    """Let `torch.export.save` store a program that returns this named tuple."""
    _register_namedtuple(result_type, serialized_type_name=f"fastdet.ops.{result_type.__name__}")


def has_values(tensor: Tensor) -> bool:
    """Whether the tensor is real. A subclass is, unless it takes over dispatch as the tracers' tensors do."""
    return not is_traced(tensor) or (
        not is_compiling() and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    )


def is_traced(tensor: Tensor) -> bool:
    """Whether a tracer or a tensor subclass is in charge, which must see the registered operator."""
    return is_compiling() or type(tensor) not in (Tensor, torch.nn.Parameter)


def define(schema: str, fake: Callable[..., Any], gradient: Gradient | None = None) -> Callable[..., Any]:
    """Register an operator, and return the function that calls it. Its first argument is a tensor."""
    name = schema[: schema.index("(")]

    def run_kernel(*arguments: Any) -> Any:
        return find_kernel(name, forced_backend.get(), arguments[0].device)(*arguments)

    @torch.no_grad()
    def run_registered(*arguments: Any) -> Any:
        return run_kernel(*[value.contiguous() if isinstance(value, Tensor) else value for value in arguments])

    for library in (_public, _native):
        library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))  # type: ignore[no-untyped-call]
        torch.library.register_fake(f"{library.ns}::{name}", fake, lib=library)
    _native.impl(name, torch.library.fallthrough_kernel, "Autograd")  # type: ignore[no-untyped-call]
    _public.impl(name, run_registered, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    traceable = getattr(torch.ops.fastdet, name).default

    if gradient is None:
        _public.impl(name, torch.library.fallthrough_kernel, "Autograd")  # type: ignore[no-untyped-call]
        run_eagerly = run_kernel
    else:
        torch.library.register_autograd(traceable, gradient.backward, setup_context=gradient.save, lib=_public)
        run_eagerly = _with_autograd(name, run_kernel, gradient)

    def call(*arguments: Any) -> Any:
        return traceable(*arguments) if is_traced(arguments[0]) else run_eagerly(*arguments)

    return call


def _with_autograd(name: str, run_kernel: Callable[..., Any], gradient: Gradient) -> Callable[..., Any]:
    def forward(ctx: Any, *arguments: Any) -> Any:
        output = run_kernel(*arguments)
        gradient.save(ctx, arguments, output)
        ctx.backend = forced_backend.get()
        return output

    def backward(ctx: Any, *gradients: Tensor) -> Any:
        # The backward pass may run in another thread, or after `use_backend` has ended.
        token = forced_backend.set(ctx.backend)
        try:
            return gradient.backward(ctx, *gradients)
        finally:
            forced_backend.reset(token)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(name.title().replace("_", ""), (torch.autograd.Function,), methods)

    def run(*arguments: Any) -> Any:
        wanted = torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments)
        # In forward mode the Function raises, where the bare kernel would drop the tangents.
        return function.apply(*arguments) if wanted or forward_ad._current_level >= 0 else run_kernel(*arguments)

    return run
