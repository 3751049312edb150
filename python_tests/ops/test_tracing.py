import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fastdet
from python_tests.ops.support import (
    FIXED_SHAPE_OPERATORS,
    OPERATORS,
    assert_same,
    example_calls,
    example_step,
    ssd_case,
)


class Subclass(torch.Tensor):
    """Sends a call through the registered operator."""


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if operator.namespace == "fastdet":
            self.calls.append((operator, arguments))
        return operator(*arguments, **options or {})


def registered_calls(name, device="cpu"):
    """The calls to `torch.ops.fastdet` that an operator and its gradient make."""
    arguments, step = example_step(name, device)
    arguments = [value.as_subclass(Subclass) if isinstance(value, torch.Tensor) else value for value in arguments]
    with Recorder() as recorder:
        step(*arguments)
    return [
        (operator, [x.detach().as_subclass(torch.Tensor) if isinstance(x, torch.Tensor) else x for x in arguments])
        for operator, arguments in recorder.calls
    ]


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.parametrize("ops", ["reference", "cpu-baseline", "cuda"], indirect=True)
def test_opcheck(ops, name):
    (operator, arguments), *_ = registered_calls(name, ops.device)
    for tensor in arguments[: example_calls()[name][1]]:
        tensor.requires_grad_()
    assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", OPERATORS)
def test_compiles_into_one_graph(ops, name):
    arguments, step = example_step(name, ops.device)
    torch.compiler.reset()
    compiled = torch.compile(getattr(fastdet.ops, name), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(step(*arguments, operator=compiled), step(*arguments))


@pytest.mark.parametrize("ops", ["cpu-baseline", "cuda"], indirect=True)
def test_inductor_with_changing_sizes(ops):
    def loss_and_detections(offsets, logits, priors, boxes, labels):
        loss = sum(fastdet.ops.multibox_loss(offsets * 2, logits, priors, boxes, labels))
        return loss, fastdet.ops.ssd_detect(offsets, logits, priors).scores

    compiled = torch.compile(loss_and_detections, fullgraph=True, dynamic=True)
    for batch, truths in [(2, 6), (3, 9)]:
        offsets, *others = (tensor.to(ops.device) for tensor in ssd_case(batch, 50, truths, 4))
        got, wanted = (function(offsets.requires_grad_(), *others) for function in (compiled, loss_and_detections))
        torch.testing.assert_close(got, wanted)
        torch.testing.assert_close(torch.autograd.grad(got[0], offsets), torch.autograd.grad(wanted[0], offsets))


@pytest.mark.parametrize("name", FIXED_SHAPE_OPERATORS)
def test_exports(name):
    arguments, _ = example_calls()[name]
    operator = getattr(fastdet.ops, name)

    class Wrapper(torch.nn.Module):
        def forward(self, *arguments):
            return operator(*arguments)

    program = torch.export.export(Wrapper(), arguments)
    assert f"fastdet.{name}" in str(program.graph)
    assert_same(program.module()(*arguments), operator(*arguments))
