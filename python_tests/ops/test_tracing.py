import io

import pytest
import torch

import fastdet
from python_tests.ops.support import (
    FIXED_SHAPE_OPERATORS,
    OPERATORS,
    assert_same,
    example_calls,
    example_step,
    registered_calls,
    ssd_case,
)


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


@pytest.mark.parametrize("name", ["multibox_loss", "yolo_loss"])
@pytest.mark.parametrize("ops", ["reference", "cpu-baseline", "cuda"], indirect=True)
def test_opcheck_of_fused_gradients(ops, name):
    (forward, inputs), *_ = registered_calls(name, ops.device)
    outputs = forward(*inputs)
    # A loss has the shape of its own gradient, so it stands in for it.
    arguments = [*outputs, *inputs] if name == "yolo_loss" else [*outputs[:2], *inputs[:5], *outputs[2:], *inputs[-2:]]
    operator = getattr(torch.ops.fastdet, f"{name}_backward").default
    assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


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
@pytest.mark.parametrize("strict", [False, True])
def test_exports_saves_and_loads(name, strict):
    arguments, _ = example_calls()[name]
    operator = getattr(fastdet.ops, name)

    class Wrapper(torch.nn.Module):
        def forward(self, *arguments):
            return operator(*arguments)

    file = io.BytesIO()
    torch.export.save(torch.export.export(Wrapper(), arguments, strict=strict), file)
    program = torch.export.load(io.BytesIO(file.getvalue()))
    assert f"fastdet.{name}" in str(program.graph)
    got, wanted = program.module()(*arguments), operator(*arguments)
    assert type(got) is type(wanted)
    assert_same(got, wanted)


@pytest.mark.parametrize("name", FIXED_SHAPE_OPERATORS)
def test_meta_tensors_give_shapes(name):
    arguments, step = example_step(name)
    got = step(*[value.to("meta") if isinstance(value, torch.Tensor) else value for value in arguments])
    assert [(value.shape, value.dtype) for value in got] == [(value.shape, value.dtype) for value in step(*arguments)]
