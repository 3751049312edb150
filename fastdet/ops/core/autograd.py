"""One derivative, in the forms that torch needs: for a registered operator, an eager call, and `torch.func`."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fastdet.backends.selection import forced_backend

Arguments = tuple[Any, ...]


class Gradient(NamedTuple):
    """How to differentiate an operator, whose tensors must come before its other arguments.

    Attributes:
        backward: Takes the gradient of each result, the prepared arguments, and the saved results. Returns a tuple
            with the gradient of each differentiable argument. With `selective`, it first takes a bool for each of
            those, and may give None where that is False.
        arguments: How many of the first arguments are differentiable. The others are constants.
        saved_results: How many of the last results exist only for `backward`.
    """

    backward: Callable[..., tuple[Tensor | None, ...]]
    arguments: int
    saved_results: int = 0
    selective: bool = False


def no_second_derivative(arguments: int) -> Gradient:
    """For a fused backward pass, whose own derivative would otherwise silently be zero."""

    def refuse(*_: Any) -> tuple[Tensor, ...]:
        raise NotImplementedError("fastdet's fused losses have no second derivative")

    return Gradient(refuse, arguments)


def in_forward_mode() -> bool:
    """Whether tensors may carry tangents, which a kernel would silently drop. torch has no public way to ask."""
    return forward_ad._current_level >= 0


class Autograd:
    """Applies a `Gradient` to an operator that takes this many tensors."""

    def __init__(self, gradient: Gradient, tensor_count: int) -> None:
        self.backward, self.differentiable, self.saved_results, self.selective = gradient
        self.tensor_count = tensor_count

    def detach_constants(self, arguments: Arguments) -> Arguments:
        for place in range(self.differentiable, self.tensor_count):
            if isinstance(constant := arguments[place], Tensor) and constant.requires_grad:
                arguments = (*arguments[:place], constant.detach(), *arguments[place + 1 :])
        return arguments

    def save(self, ctx: Any, inputs: Arguments, output: Any) -> None:
        tensors, results = inputs[: self.tensor_count], []
        if self.saved_results:
            tensors += (saved := tuple(output[-self.saved_results :]))
            ctx.mark_non_differentiable(*saved)
            ctx.set_materialize_grads(False)  # or autograd would fill large tensors of zeros for the saved results
            results = [(result.shape, result.dtype) for result in output[: -self.saved_results]]
        ctx.save_for_backward(*tensors)
        ctx.call = inputs[self.tensor_count :], results, forced_backend.get()

    def differentiate(self, ctx: Any, *gradients: Any, prepare: Callable[..., Arguments] | None = None) -> Arguments:
        """`prepare` is for arguments that were saved as the user gave them."""
        (settings, results, backend), tensors = ctx.call, ctx.saved_tensors
        arguments = tensors[: self.tensor_count] + settings
        if prepare:
            arguments = prepare(*arguments)
        if results:
            gradients = gradients[: len(results)]
            for place, (shape, dtype) in enumerate(results):
                if gradients[place] is None:
                    gradients = (*gradients[:place], tensors[0].new_zeros(shape, dtype=dtype), *gradients[place + 1 :])
        wanted = ctx.needs_input_grad[: self.differentiable] if self.selective else ()
        # The backward pass may run in another thread, or after `use_backend` has ended.
        token = forced_backend.set(backend)
        try:
            found = self.backward(*wanted, *gradients, *arguments, *tensors[self.tensor_count :])
        finally:
            forced_backend.reset(token)
        return found + (None,) * (len(arguments) - self.differentiable)

    def around(self, name: str, run_kernel: Callable[[Arguments], Any]) -> Callable[[Arguments], Any]:
        """The same function of prepared arguments, for eager calls, with the gradient where one is wanted."""

        def forward(ctx: Any, *arguments: Any) -> Any:
            output = run_kernel(arguments)
            self.save(ctx, arguments, output)
            return output

        # Compiled autograd takes no bound method.
        function = _function(
            name, forward=forward, backward=lambda ctx, *gradients: self.differentiate(ctx, *gradients)
        )

        def run(arguments: Arguments) -> Any:
            for tensor in arguments[: self.differentiable]:
                if tensor.requires_grad and torch.is_grad_enabled():
                    break
            else:
                if not in_forward_mode():  # where the Function raises if there is a tangent
                    return run_kernel(arguments)
            return function.apply(*self.detach_constants(arguments))

        return run

    def for_func_grad(self, name: str, registered: Callable[..., Any], prepare: Callable[..., Arguments]) -> Any:
        """The registered operator with a gradient that `torch.func` accepts, as it does not the registered one."""
        function = _function(
            name,
            forward=lambda *arguments: registered(*arguments),
            setup_context=self.save,
            backward=partial(self.differentiate, prepare=prepare),
        )
        function.generate_vmap_rule = True
        return function.apply


def _function(name: str, **methods: Callable[..., Any]) -> Any:
    members = {key: staticmethod(method) for key, method in methods.items()}
    return type(name.title().replace("_", ""), (torch.autograd.Function,), members)
