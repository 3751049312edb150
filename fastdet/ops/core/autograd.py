"""One derivative, in the two forms that torch needs: for a registered operator, and for an eager call."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fastdet.backends.selection import forced_backend

Arguments = tuple[Any, ...]


@dataclass(frozen=True)
class Gradient:
    """How to differentiate an operator.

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

    def is_wanted(self, arguments: Arguments) -> bool:
        if torch.is_grad_enabled():
            for tensor in arguments[: self.arguments]:
                if tensor.requires_grad:
                    return True
        return False

    def detach_constants(self, arguments: Arguments) -> Arguments:
        constants = arguments[self.arguments :]
        return (
            *arguments[: self.arguments],
            *[value.detach() if isinstance(value, Tensor) and value.requires_grad else value for value in constants],
        )

    def save(self, ctx: Any, inputs: Arguments, output: Any) -> None:
        ctx.backend = forced_backend.get()
        tensors = [value for value in inputs if value is None or isinstance(value, Tensor)]
        ctx.settings = [None if isinstance(value, Tensor) else value for value in inputs]
        if self.saved_results:
            results, saved = output[: -self.saved_results], output[-self.saved_results :]
            tensors += saved
            ctx.mark_non_differentiable(*saved)
            ctx.set_materialize_grads(False)  # or autograd would fill large tensors of zeros for the saved results
            ctx.results = [(result.shape, result.dtype) for result in results]
        ctx.save_for_backward(*tensors)

    def differentiate(self, ctx: Any, gradients: Arguments, prepare: Callable[..., Arguments] | None) -> Arguments:
        """`prepare` is for arguments that were saved as the user gave them."""
        tensors = iter(ctx.saved_tensors)
        arguments: Any = [next(tensors) if value is None else value for value in ctx.settings]
        if prepare:
            arguments = prepare(*arguments)
        if self.saved_results:
            gradients = tuple(
                arguments[0].new_zeros(shape, dtype=dtype) if gradient is None else gradient
                for gradient, (shape, dtype) in zip(gradients, ctx.results, strict=False)
            )
        wanted = ctx.needs_input_grad[: self.arguments] if self.selective else ()
        # The backward pass may run in another thread, or after `use_backend` has ended.
        token = forced_backend.set(ctx.backend)
        try:
            found = self.backward(*wanted, *gradients, *arguments, *tensors)
        finally:
            forced_backend.reset(token)
        return found + (None,) * (len(ctx.settings) - self.arguments)

    def function(self, name: str, kernel: Callable[..., Any]) -> Any:
        """The `autograd.Function` of eager calls, which takes prepared arguments."""

        def forward(ctx: Any, *arguments: Any) -> Any:
            output = kernel(*arguments)
            self.save(ctx, arguments, output)
            return output

        def backward(ctx: Any, *gradients: Tensor) -> Arguments:
            return self.differentiate(ctx, gradients, None)

        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        return type(name.title().replace("_", ""), (torch.autograd.Function,), methods)


def no_second_derivative(arguments: int) -> Gradient:
    """For a fused backward pass, whose own derivative would otherwise silently be zero."""

    def refuse(*_: Any) -> tuple[Tensor, ...]:
        raise NotImplementedError("fastdet's fused losses have no second derivative")

    return Gradient(refuse, arguments)


def in_forward_mode() -> bool:
    """Whether tensors may carry tangents, which a kernel would silently drop. torch has no public way to ask."""
    return forward_ad._current_level >= 0
