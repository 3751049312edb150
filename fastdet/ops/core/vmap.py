"""How operators run under `torch.vmap`: in one call where the mapped axis can join the batch, and else in a loop."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Batched(NamedTuple):
    """The arguments that have a batch axis. Each image's results must depend on that image alone.

    With `any_rank` they have any number of leading axes, which broadcast.
    """

    names: tuple[str, ...] = ()
    any_rank: bool = False


def vmap_rule(operator: Callable[..., Any], names: Sequence[str], batched: Batched) -> Callable[..., Any]:
    def rule(info: Any, axes: Sequence[int | None], *arguments: Any) -> tuple[Any, int]:
        size = info.batch_size
        mapped = {place: arguments[place].movedim(axis, 0) for place, axis in enumerate(axes) if axis is not None}

        def call(replaced: dict[int, Tensor]) -> Any:
            return operator(*[replaced.get(place, value) for place, value in enumerate(arguments)])

        places = [place for place, name in enumerate(names) if name in batched.names and arguments[place] is not None]
        if not mapped.keys() <= set(places):
            results = [call({place: tensor[index] for place, tensor in mapped.items()}) for index in range(size)]
            if isinstance(results[0], Tensor):
                return torch.stack(results), 0
            return tuple(map(torch.stack, zip(*results, strict=True))), 0

        stacks = {
            place: mapped[place] if place in mapped else arguments[place].expand(size, *arguments[place].shape)
            for place in places
        }
        if batched.any_rank:
            rank = max(stack.dim() for stack in stacks.values())
            aligned = {
                place: stack.unflatten(0, (size,) + (1,) * (rank - stack.dim())) for place, stack in stacks.items()
            }
            return call(aligned), 0
        batch = stacks[places[0]].shape[1]
        result = call({place: stack.flatten(0, 1) for place, stack in stacks.items()})
        if isinstance(result, Tensor):
            return torch.unflatten(result, 0, (size, batch)), 0
        return tuple(torch.unflatten(tensor, 0, (size, batch)) for tensor in result), 0

    return rule
