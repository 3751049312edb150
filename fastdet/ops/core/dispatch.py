"""How a call reaches its kernel.

Each operator is registered as `torch.ops.fastdet.<name>`, complete with its checks, gradient, fake kernel and `vmap`
rule. That is what every tracer and transform sees, and it picks the backend when it runs. Only a plain eager call goes
straight to the kernel, because the trip through torch's dispatcher and back would cost more than a small problem does.
"""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils._pytree import _register_namedtuple

from fastdet.backends import native
from fastdet.backends.selection import Kernels, forced_backend, is_out_of_memory
from fastdet.ops.core import checks
from fastdet.ops.core.autograd import Arguments, Autograd, Gradient, in_forward_mode
from fastdet.ops.core.tracing import (
    is_exporting_onnx,
    is_plain_eager,
    is_under_func_grad,
    never_compiled_alone,
    quiet_tracer,
)
from fastdet.ops.core.vmap import Batched, vmap_rule

_public: Any = torch.library.Library("fastdet", "DEF")  # type: ignore[no-untyped-call]
_native: Any = torch.library.Library(native.NAMESPACE, "DEF")  # type: ignore[no-untyped-call]
_UNBATCHED = Batched()

OPERATORS: dict[str, "Operator"] = {}


class Operator:
    """Registers an operator, and calls it.

    Args:
        family: The package whose `reference` and `triton` modules have a function of the operator's name.
        schema: In torch's notation. The first argument is a tensor. Saved programs hold it, so it may only gain
            arguments with defaults.
        prepare: Checks the arguments, and returns them as kernels take them: in the compute or storage dtype, and
            with whatever strides they had.
        fake: Returns empty results for prepared arguments.
        gradient: Left out if the results are constants.
        batched: Lets `vmap` make one call.
        onnx: The family's module whose function of this name exports as standard ONNX.
    """

    def __init__(
        self,
        family: str,
        schema: str,
        prepare: Callable[..., Arguments],
        fake: Callable[..., Any],
        gradient: Gradient | None = None,
        batched: Batched = _UNBATCHED,
        onnx: Literal["reference", "onnx"] | None = None,
    ) -> None:
        self.family, self.name = family, schema[: schema.index("(")]
        self.prepare, self.fake, self.onnx = prepare, fake, onnx
        self.kernels = Kernels(family, self.name)
        OPERATORS[self.name] = self

        _native.define(schema)
        _native.impl(self.name, torch.library.fallthrough_kernel, "Autograd")
        _public.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        _public.impl(self.name, self._run_registered, "CompositeExplicitAutograd")
        self.registered = getattr(torch.ops.fastdet, self.name).default
        self.parameters = [(parameter.name, str(parameter.type)) for parameter in self.registered._schema.arguments]
        names = [name for name, _ in self.parameters]
        torch.library.register_fake(self.registered, lambda *arguments: fake(*prepare(*arguments)), lib=_public)
        torch.library.register_vmap(self.registered, vmap_rule(self.registered, names, batched), lib=_public)

        self.autograd = None
        self._run_eagerly: Callable[[Arguments], Any] = self._run_kernel
        if gradient is None:
            _public.impl(self.name, torch.library.fallthrough_kernel, "Autograd")
            return
        self.autograd = Autograd(gradient, sum("Tensor" in kind for _, kind in self.parameters))
        self._run_eagerly = self.autograd.around(self.name, self._run_kernel)
        backward = partial(self.autograd.differentiate, prepare=prepare)
        torch.library.register_autograd(self.registered, backward, setup_context=self.autograd.save, lib=_public)
        self._run_under_func_grad = self.autograd.for_func_grad(self.name, self.registered, prepare)

    @never_compiled_alone
    def call(self, *arguments: Any) -> Any:
        if is_plain_eager(arguments):
            return self._run_eagerly(self.prepare(*arguments))
        return self._call_registered(arguments)

    @never_compiled_alone
    def call_prepared(self, *arguments: Any) -> Any:
        """The same for a backward pass, whose arguments need no second check."""
        return self._run_eagerly(arguments) if is_plain_eager(arguments) else self._call_registered(arguments)

    def _run_kernel(self, arguments: Arguments) -> Any:
        kernel = self.kernels[forced_backend.get(), arguments[0].device]
        try:
            return (kernel or self.fake)(*arguments)
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error) and not isinstance(error, torch.OutOfMemoryError):
                raise torch.OutOfMemoryError(f"{self.name}: {error}") from error
            raise

    def _call_registered(self, arguments: Arguments) -> Any:
        arguments = tuple(
            _as_declared(name, kind, value) for (name, kind), value in zip(self.parameters, arguments, strict=True)
        )
        if self.onnx and is_exporting_onnx():
            with quiet_tracer():
                arguments = self.prepare(*arguments)
            return getattr(import_module(f"{self.family}.{self.onnx}"), self.name)(*arguments)
        if not self.autograd:
            return self.registered(*arguments)
        run = self._run_under_func_grad if is_under_func_grad() else self.registered
        return run(*self.autograd.detach_constants(arguments))

    @torch.no_grad()
    @never_compiled_alone
    def _run_registered(self, *arguments: Any) -> Any:
        if self.autograd and in_forward_mode():
            raise NotImplementedError(f"fastdet's {self.name} has no forward-mode derivative (jvp)")
        result = self._run_kernel(self.prepare(*arguments))
        # Compiled code relies on the fake kernel's strides.
        return result.contiguous() if isinstance(result, Tensor) else tuple(tensor.contiguous() for tensor in result)


def _as_declared(name: str, kind: str, value: Any) -> Any:
    """The argument as the schema's type, or an error that is clearer than the dispatcher's."""
    if value is None and kind.startswith("Optional"):
        return None
    if isinstance(value, torch.fx.Proxy):
        return value
    if kind in ("float", "Optional[float]"):
        return checks.number(name, value)
    if kind in ("int", "Optional[int]"):
        return checks.integer(name, value, 0, checks.MAX_INTEGER)
    if kind in ("Tensor", "Optional[Tensor]") and not isinstance(value, Tensor):
        raise checks.wrong_type(name, value)
    return value


def make_exportable(result_type: type) -> None:
    """Let `torch.export.save` store a program that returns this named tuple."""
    _register_namedtuple(result_type, serialized_type_name=f"fastdet.ops.{result_type.__name__}")
