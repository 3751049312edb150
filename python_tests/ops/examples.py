"""Any operator's call as a function from tensors to tensors, which is all that the generic tests need."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import fastdet
from python_tests.ops.specs import Sizes, all_specs


class Example:
    """`call` is the spec's example at these sizes unless it is given. `tensors` are its tensors, on the device."""

    def __init__(self, name, device="cpu", sizes=None, call=None):
        self.spec = all_specs()[name]
        self.operator = getattr(fastdet.ops, self.spec.form_of or name)
        self.call = call or self.spec.example(sizes or Sizes())
        leaves, self._structure = tree_flatten(tuple(self.call))
        self.tensors = [leaf.to(device) for leaf in leaves if isinstance(leaf, torch.Tensor)]
        self._settings = {place: leaf for place, leaf in enumerate(leaves) if not isinstance(leaf, torch.Tensor)}

    def call_with(self, tensors):
        """The arguments and options, with these tensors."""
        leaves = list(tensors)
        for place, setting in self._settings.items():
            leaves.insert(place, setting)
        return tree_unflatten(leaves, self._structure)

    def result(self, *tensors):
        arguments, options = self.call_with(tensors)
        return self.operator(*arguments, **options)

    def function(self, *tensors):
        return tuple(tree_leaves(self.result(*tensors)))

    def step(self, tensors=None, function=None):
        """The results, then the gradients of a sum that weights their elements differently."""
        tensors, count = tensors or self.tensors, self.spec.differentiable
        leaves = [tensor.detach().requires_grad_() for tensor in tensors[:count]]
        results = tree_leaves((function or self.function)(*leaves, *tensors[count:]))
        gradients = ()
        if leaves:
            terms = [(index, result) for index, result in enumerate(results) if result.is_floating_point()]
            gradients = torch.autograd.grad([term for _, term in terms], leaves, [_weights(*term) for term in terms])
        return [value.detach() for value in (*results, *gradients)]


def _weights(index, result):
    steps = torch.arange(result.numel(), device=result.device).view(result.shape)
    return (steps % 7 / 4 + (index + 1.5)).to(result.dtype)


def map_floats(function, tensors):
    return [function(tensor) if tensor.is_floating_point() else tensor for tensor in tensors]


class Recorder(TorchDispatchMode):
    """Stands for any tracer. Notes the calls to fastdet's operators, public or not."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if operator.namespace.startswith("fastdet"):
            self.calls.append((operator, arguments))
        return operator(*arguments, **options or {})


def registered_calls(example):
    """The calls to `torch.ops.fastdet` that an operator and its gradient make."""
    with Recorder() as recorder:
        example.step()
    return [
        (operator, [value.detach() if isinstance(value, torch.Tensor) else value for value in arguments])
        for operator, arguments in recorder.calls
    ]
