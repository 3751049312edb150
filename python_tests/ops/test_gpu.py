"""What only a GPU can show: no waits for the host, CUDA graphs, streams and very large tensors."""

import pytest
import torch

import fastdet
from python_tests.ops.examples import Example
from python_tests.ops.specs import operators
from python_tests.ops.support import assert_same, random_boxes, ssd_case

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.parametrize("ops", ["cuda", "triton"], indirect=True),
]
# About 50 ms, far longer than any call here takes to launch.
BUSY_CYCLES = 100_000_000


def two_examples(name):
    first = Example(name, "cuda")
    return first.step, first.tensors, Example(name, "cuda").tensors


def overwrite(arguments, values):
    for argument, value in zip(arguments, values, strict=True):
        argument.copy_(value)


@pytest.mark.parametrize("name", operators(fixed_shape=True))
def test_never_waits_for_the_gpu(ops, name):
    step, arguments, _ = two_examples(name)
    step(arguments)
    torch.cuda._sleep(10 * BUSY_CYCLES)
    idle = torch.cuda.current_stream().record_event()
    step(arguments)
    assert not idle.query()
    torch.cuda.synchronize()


@pytest.mark.parametrize("name", operators(fixed_shape=True))
def test_a_captured_graph_follows_new_inputs(ops, name):
    step, arguments, others = two_examples(name)
    wanted = step(others)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = step(arguments)
    graph.replay()
    overwrite(arguments, others)
    graph.replay()
    assert_same(got, wanted)


@pytest.mark.parametrize("name", operators())
def test_runs_on_the_current_stream(ops, name):
    step, arguments, others = two_examples(name)
    wanted = step(others)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # A kernel on any other stream would run now, on the old values.
        torch.cuda._sleep(BUSY_CYCLES)
        overwrite(arguments, others)
        got = step(arguments)
    torch.cuda.synchronize()
    assert_same(got, wanted)


def test_iou_past_two_billion_elements(ops):
    first, second = random_boxes(50_000).cuda(), random_boxes(45_001).cuda()
    assert_same(fastdet.ops.box_iou(first, second)[-9:], fastdet.ops.box_iou(first[-9:], second))


def test_loss_and_detection_past_two_billion_elements(ops):
    offsets, logits, priors, boxes, labels = (tensor.cuda() for tensor in ssd_case(1, 8732, 5, 999))
    offsets, logits = offsets.bfloat16(), logits.bfloat16()
    many = [tensor.expand(256, *tensor.shape[1:]).contiguous() for tensor in (offsets, logits, boxes, labels)]
    found, wanted = fastdet.ops.ssd_detect(*many[:2], priors), fastdet.ops.ssd_detect(offsets, logits, priors)
    assert_same([tensor[-1:] for tensor in found], list(wanted))
    terms = fastdet.ops.multibox_loss(many[0], many[1].requires_grad_(), priors, *many[2:])
    torch.testing.assert_close(terms, fastdet.ops.multibox_loss(offsets, logits, priors, boxes, labels))
    (gradient,) = torch.autograd.grad(terms.confidence, many[1])
    assert gradient[0].any()
    assert_same(gradient[-1], gradient[0])
