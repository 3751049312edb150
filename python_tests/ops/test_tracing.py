"""Every way of running a model gives the eager values and gradients, or raises."""

import io
import subprocess
import sys
import warnings
from functools import cache

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode

import fastdet
from fastdet.ops.core.tracing import is_plain_eager
from python_tests.ops.examples import Example, map_floats, registered_calls
from python_tests.ops.specs import Sizes, operators
from python_tests.ops.support import assert_same, ssd_case

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning", "ignore:.*torch.jit.*:FutureWarning"),
    pytest.mark.filterwarnings("error::torch.jit.TracerWarning"),
]
each_operator = pytest.mark.parametrize("name", operators())
# No tracer can tell the CPU's instruction sets apart.
each_backend = pytest.mark.parametrize(
    "ops", ["reference", "cpu-baseline", "triton", "cuda", "emulated"], indirect=True
)


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *tensors):
        return self.function(*tensors)


def saved_and_loaded(package, program):
    file = io.BytesIO()
    package.save(program, file)
    return package.load(io.BytesIO(file.getvalue()))


def traced(example):
    return saved_and_loaded(torch.jit, torch.jit.trace(example.function, example.tensors, check_trace=False))


def compiled(example):
    torch.compiler.reset()
    function = torch.compile(example.operator, fullgraph=True, backend="aot_eager")

    def run(*tensors):
        arguments, options = example.call_with(tensors)
        return function(*arguments, **options)

    example.step(function=run)
    return run


def exported(example):
    return saved_and_loaded(torch.export, torch.export.export(Module(example.function), (*example.tensors,))).module()


def mapped(example, count=None):
    """Maps the first `count` tensors over the example's and the caller's, and gives the caller's results."""

    def run(*tensors):
        # Results of different lengths would not stack.
        others = example.tensors if example.spec.fixed_shape else tensors
        stacks = [torch.stack(pair, dim=1) for pair in zip(others[:count], tensors[:count], strict=True)]
        axes = (1,) * len(stacks) + (None,) * (len(tensors) - len(stacks))
        return [result[1] for result in torch.vmap(example.function, axes)(*stacks, *tensors[len(stacks) :])]

    return run


TRANSFORMS = {
    "jit.trace": traced,
    "make_fx": lambda example: make_fx(lambda *tensors: example.function(*tensors))(*example.tensors),
    "vmap": mapped,
    "vmap of one argument": lambda example: mapped(example, 1),
    "functionalize": lambda example: torch.func.functionalize(example.function),
    "compile": compiled,
    "export": exported,
}


@cache
def inputs_and_answer(name, backend, device):
    torch.manual_seed(1)
    example = Example(name, device)
    return example.tensors, example.step()


@cache
def transformed(transform, name, device, backend):
    torch.manual_seed(0)
    return TRANSFORMS[transform](Example(name, device))


@each_backend
@pytest.mark.parametrize("transform", TRANSFORMS)
@each_operator
def test_gives_the_eager_values_and_gradients_on_other_inputs(ops, name, transform):
    # The two slow ones trace with fake tensors, so one program serves every backend.
    function = transformed(transform, name, ops.device, None if transform in ("compile", "export") else ops.name)
    tensors, wanted = inputs_and_answer(name, ops.name, ops.device)
    torch.testing.assert_close(Example(name).step(tensors, function), wanted)


@each_operator
def test_a_trace_takes_other_sizes_and_dtypes(name):
    example = Example(name)
    tensors = map_floats(torch.Tensor.bfloat16, Example(name, sizes=Sizes(batch=3, rows=90)).tensors)
    assert_same(example.step(tensors, traced(example)), example.step(tensors))


@pytest.mark.parametrize("setting", ["max_detections", "score_threshold"])
def test_a_trace_refuses_a_setting_that_it_would_freeze(setting):
    def detect(boxes, scores):
        return fastdet.ops.multiclass_nms(boxes, scores, **{setting: boxes.shape[1]})

    with pytest.raises(TypeError, match=f"{setting} must be a Python number in a trace"):
        torch.jit.trace(detect, Example("multiclass_nms").tensors[:2])


@each_operator
def test_a_tracer_sees_only_registered_operators(name):
    seen = []

    class Watcher(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            seen.append(function)
            return function(*arguments, **options or {})

    example = Example(name)
    with Watcher():
        example.function(*example.tensors)
    assert {operator.namespace for operator, _ in registered_calls(Example(name))} == {"fastdet"}
    assert {function.namespace for function in seen if hasattr(function, "namespace")} == {"fastdet"}


def test_any_dispatch_key_of_a_future_transform_ends_the_shortcut():
    keys = torch._C.DispatchKey
    assert is_plain_eager((torch.ones(1), 0.5, None))
    with torch.inference_mode(), torch.autocast("cpu"):
        assert is_plain_eager(())
    for key in (keys.Conjugate, keys.FuncTorchVmapMode, keys.PythonDispatcher, keys.ZeroTensor):
        with torch._C._IncludeDispatchKeyGuard(key):
            assert not is_plain_eager(())


def tangent_by_duals(function, primal, tangent):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(primal, tangent))).tangent


DERIVATIVES = {
    "duals": tangent_by_duals,
    "jvp": lambda function, primal, tangent: torch.func.jvp(function, (primal,), (tangent,))[1],
    "jacfwd": lambda function, primal, tangent: (torch.func.jacfwd(function)(primal) * tangent).sum(),
    "grad": lambda function, primal, tangent: (torch.func.grad(function)(primal) * tangent).sum(),
    "jacrev": lambda function, primal, tangent: (torch.func.jacrev(function)(primal) * tangent).sum(),
}


@pytest.mark.parametrize("name", operators(differentiable=True))
@pytest.mark.parametrize("derivative", DERIVATIVES)
@pytest.mark.parametrize("transform", [None, "jit.trace", "make_fx", "vmap"])
def test_other_derivatives_are_right_or_raise(name, derivative, transform):
    example = Example(name, sizes=Sizes(rows=9))
    function = TRANSFORMS[transform](example) if transform else example.function
    first, *others = example.tensors

    def loss(first):
        # The second term keeps a dropped derivative from raising by itself.
        return sum(result.sum() for result in function(first, *others)) + 0 * first.sum()

    tangent, leaf = torch.randn_like(first), first.clone().requires_grad_()
    wanted = (torch.autograd.grad(loss(leaf), leaf)[0] * tangent).sum()
    assert wanted != 0
    try:
        got = DERIVATIVES[derivative](loss, first, tangent)
    except (NotImplementedError, RuntimeError):
        return
    torch.testing.assert_close(got, wanted, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", operators(differentiable=True))
@pytest.mark.parametrize("ops", ["reference", "cpu-baseline", "triton", "cuda"], indirect=True)
def test_gradients_by_torch_func(ops, name):
    example = Example(name, ops.device, Sizes(rows=9))
    first, *others = example.tensors

    def loss(first):
        return sum(result.square().sum() for result in example.function(first, *others))

    samples = torch.stack([first, 0.9 * first])
    leaves = [sample.clone().requires_grad_() for sample in samples]
    wanted = torch.stack(torch.autograd.grad([loss(leaf) for leaf in leaves], leaves))
    for got in (
        torch.vmap(torch.func.grad(loss))(samples),
        torch.func.grad(lambda samples: torch.vmap(loss)(samples).sum())(samples),
    ):
        torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-4)
    value, pull_back = torch.func.vjp(loss, first)
    with torch.no_grad():
        torch.testing.assert_close(pull_back(torch.ones_like(value))[0], wanted[0], rtol=1e-4, atol=1e-4)


@each_backend
def test_a_gradient_of_zeros_that_have_no_memory(ops):
    logits = torch.randn(2, 5, 3, device=ops.device, requires_grad=True)
    fastdet.ops.focal_loss(logits, torch.zeros(2, 5, dtype=torch.int64, device=ops.device)).sgn().sum().backward()
    assert not logits.grad.any()


@pytest.mark.parametrize("name", ["box_iou", "multibox_loss"])
def test_compiled_autograd_after_an_eager_forward_pass(name):
    example = Example(name)
    torch.compiler.reset()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        got = example.step()
    torch.testing.assert_close(got, example.step())


@pytest.mark.parametrize("ops", ["reference", "cpu-baseline"], indirect=True)
def test_a_graph_break_compiles_no_part_of_a_kernel(ops):
    def kept_boxes(boxes, scores):
        return boxes[fastdet.ops.nms(boxes * 2, scores, 0.5)]

    def record(graph, _):
        compiled_calls.extend(node.name for node in graph.graph.nodes if node.op.startswith("call"))
        return graph

    compiled_calls, tensors = [], Example("nms").tensors
    torch.compiler.reset()
    assert_same(torch.compile(kept_boxes, backend=record)(*tensors), kept_boxes(*tensors))
    assert compiled_calls == ["mul", "getitem"]


@pytest.mark.parametrize("name", operators(twice_differentiable=True))
def test_second_derivatives_through_a_trace_that_converts_its_inputs(name):
    example = Example(name)

    def curvature(function):
        first, second = example.tensors[0].clone().requires_grad_(), example.tensors[1].double()
        (gradient,) = torch.autograd.grad(function(first, second)[0].square().sum(), first, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), first)[0]

    wanted = curvature(example.function)
    assert wanted.any()
    torch.testing.assert_close(curvature(traced(example)), wanted, rtol=1e-4, atol=1e-4)


def test_vmap_raises_for_results_of_different_lengths():
    boxes = torch.tensor([[[0.0, 0, 1, 1], [0, 0, 1, 1]], [[0, 0, 1, 1], [2, 2, 3, 3]]])
    with pytest.raises(RuntimeError, match="equal size"):
        torch.vmap(lambda boxes: fastdet.ops.nms(boxes, torch.ones(2), 0.5))(boxes)


@pytest.mark.parametrize("name", operators(scripts=True))
@each_backend
def test_scripts(ops, name):
    example = Example(name, ops.device)
    script = torch.jit.script(example.operator)

    def run(*tensors):
        arguments, options = example.call_with(tensors)
        return script(*arguments, **options)

    for tensors in (example.tensors, map_floats(torch.Tensor.half, example.tensors)):
        torch.testing.assert_close(example.step(tensors, run), example.step(tensors))


LOAD_AND_RUN = """
import sys, torch, fastdet.ops
for name in sys.argv[1:]:
    tensors, wanted = torch.load(f"{name}.data")
    torch.testing.assert_close(torch.jit.load(f"{name}.pt")(*tensors), wanted)
"""


def test_saved_traces_run_in_a_fresh_process(tmp_path):
    for name in operators():
        example, other = Example(name), Example(name)
        torch.jit.trace(example.function, example.tensors).save(f"{tmp_path / name}.pt")
        torch.save((other.tensors, other.function(*other.tensors)), tmp_path / f"{name}.data")
    subprocess.run([sys.executable, "-c", LOAD_AND_RUN, *[tmp_path / name for name in operators()]], check=True)


@each_operator
@pytest.mark.parametrize("ops", ["reference", "cpu-baseline", "cuda"], indirect=True)
def test_opcheck(ops, name):
    (forward, arguments), *backward = registered_calls(Example(name, ops.device))
    for tensor in arguments[: Example(name).spec.differentiable]:
        tensor.requires_grad_()
    # The other checks see only the registration, which all backends share.
    checks = {} if ops.name == "cpu" else {"test_utils": ("test_schema", "test_faketensor")}
    for operator, values in [(forward, arguments), *backward]:
        with warnings.catch_warnings(action="ignore"):
            assert set(torch.library.opcheck(operator, values, **checks).values()) == {"SUCCESS"}


@pytest.mark.parametrize("ops", ["cpu-baseline", "cuda"], indirect=True)
def test_inductor_with_changing_sizes(ops):
    def loss_and_detections(offsets, logits, priors, boxes, labels):
        loss = sum(fastdet.ops.multibox_loss(offsets * 2, logits.mT, priors, boxes, labels))
        return loss, fastdet.ops.ssd_detect(offsets, logits.mT, priors).scores

    compiled = torch.compile(loss_and_detections, fullgraph=True, dynamic=True)
    for batch, truths in [(2, 6), (3, 9)]:
        offsets, logits, *others = (tensor.to(ops.device) for tensor in ssd_case(batch, 50, truths, 4))
        leaves = offsets.requires_grad_(), logits.mT.contiguous().requires_grad_()
        got, wanted = (function(*leaves, *others) for function in (compiled, loss_and_detections))
        torch.testing.assert_close(got, wanted)
        torch.testing.assert_close(torch.autograd.grad(got[0], leaves), torch.autograd.grad(wanted[0], leaves))


def test_exports_with_sizes_that_depend_on_values():
    def confident(boxes, scores):
        boxes, scores = boxes[scores > 0.3], scores[scores > 0.3]
        kept = boxes[fastdet.ops.nms(boxes, scores, 0.5)]
        return fastdet.ops.box_iou(kept, boxes)

    rows = {0: torch.export.Dim("rows")}
    program = torch.export.export(Module(confident), (*Example("nms").tensors,), dynamic_shapes=((rows, rows),))
    tensors = Example("nms", sizes=Sizes(rows=200)).tensors
    assert_same(program.module()(*tensors), confident(*tensors))


@each_operator
def test_strict_export_keeps_the_result_type(name):
    example = Example(name)

    def function(*tensors):
        return example.operator(*tensors, *settings, **options)

    arguments, options = example.call
    tensors = [value for value in arguments if isinstance(value, torch.Tensor)]
    settings = arguments[len(tensors) :]
    program = saved_and_loaded(torch.export, torch.export.export(Module(function), (*tensors,), strict=True))
    assert "torch.ops.fastdet." in str(program.graph)
    got, wanted = program.module()(*tensors), function(*tensors)
    assert type(got) is type(wanted)
    assert_same(got, wanted)


@pytest.mark.parametrize("name", operators(fixed_shape=True))
def test_meta_tensors_give_shapes(name):
    example = Example(name)
    got, wanted = example.step([tensor.to("meta") for tensor in example.tensors]), example.step()
    assert [(value.shape, value.dtype) for value in got] == [(value.shape, value.dtype) for value in wanted]
