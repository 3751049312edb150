from collections import Counter

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from fastdet.hardware import autocast
from fastdet.models import SSD300, YOLOv1
from fastdet.prediction import Predictor, fusion, onnx_format
from fastdet.prediction.onnx_replay import OnnxReplay
from fastdet.prediction.recording import NotRecordable, record
from python_tests.colour_detector import RED, colour_detector, scene

CPU = torch.device("cpu")
pytestmark = pytest.mark.skipif(not fusion.can_fuse(CPU, torch.float32), reason="needs oneDNN on x86")


def pixels(count, width, height):
    return torch.randint(256, (count, height, width, 3), dtype=torch.uint8).permute(0, 3, 1, 2)


@torch.no_grad()
def with_statistics(model, images):
    """A fresh batch norm is the identity, or zero at the end of a block, which would hide a wrong folding."""
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
            layer.weight.uniform_(0.5, 1)
            layer.bias.normal_(std=0.3)
    model.train()(images)
    return model.eval().requires_grad_(False)


def step_names(network, example):
    with torch.inference_mode():
        return Counter(step.name for step in fusion.fuse(record(network, example)).steps)


MODELS = {
    "residual": lambda: SSD300(2, "test_resnet", input_size=(96, 64)),
    "squeeze-and-excitation": lambda: SSD300(2, "mobilenetv3_small_050", input_size=(64, 96)),
    "silu": lambda: SSD300(2, "test_efficientnet", input_size=(64, 64)),
    "standardised weights": lambda: SSD300(2, "test_nfnet", input_size=(64, 64)),
    "transformer": lambda: YOLOv1(2, "test_vit", input_size=64, grid_size=2),
    "dense head": lambda: YOLOv1(2, [[3, 8, 2, 1], "M", [3, 8, 2, 1]], hidden=16, input_size=(48, 32), grid_size=2),
}


@pytest.mark.parametrize("build", MODELS.values(), ids=MODELS)
def test_fused_outputs_are_the_models_for_any_batch(build, monkeypatch):
    monkeypatch.setattr(onnx_format, "find_spec", lambda name: None)
    torch.manual_seed(0)
    model = build()
    images = pixels(8, *model.framing.size)
    with_statistics(model, images)
    with torch.inference_mode():
        network = fusion.FusedNetwork(model, images[:1], batch_size=3)
        for count in (1, 3, 8):
            torch.testing.assert_close(network(images[:count]), model(images[:count]), atol=2e-3, rtol=2e-3)


@pytest.mark.skipif(not fusion.can_fuse(CPU, torch.bfloat16), reason="needs bfloat16")
def test_bfloat16_is_near_float32():
    torch.manual_seed(0)
    images = pixels(8, 96, 64)
    model = with_statistics(MODELS["residual"](), images)
    with torch.inference_mode():
        exact = model(images).logits
        with autocast(CPU, torch.bfloat16):
            logits = fusion.FusedNetwork(model, images[:1], batch_size=8)(images).logits
    assert logits.dtype == torch.bfloat16
    assert (logits - exact).norm() < 0.05 * exact.norm()


def test_batch_norms_sums_and_activations_go_into_the_convolutions():
    backbone = SSD300(2, "resnet10t", input_size=(64, 64)).backbone.eval().requires_grad_(False)
    assert step_names(backbone, torch.zeros(1, 3, 64, 64)).keys() == {"convolve", "max_pool2d", "avg_pool2d"}


def read_twice(conv, x):
    y = conv(x)
    return y.relu() + y


def sum_seen_through_a_view(conv, x):
    y = x * 2
    view = y[:, :2]
    y += conv(x)
    return view


def input_changed_before_the_sum(conv, x):
    z = x * 2
    y = conv(z)
    z.relu_()
    return y + z


@pytest.mark.parametrize(
    "forward",
    [
        read_twice,
        sum_seen_through_a_view,
        input_changed_before_the_sum,
        lambda conv, x: (y := conv(x)) + y,
        lambda conv, x: torch.add(conv(x), x, alpha=3),
        lambda conv, x: x.mean((2, 3), keepdim=True) + conv(x),
        lambda conv, x: F.hardswish(conv(x) + x),
        lambda conv, x: F.hardtanh(conv(x), -0.1, 0.3),
        lambda conv, x: F.leaky_relu(conv(x), 0.3),
        lambda conv, x: F.leaky_relu_(conv(x), 0.3),
        lambda conv, x: conv(x.mean((2, 3), keepdim=True)),
    ],
)
def test_what_only_looks_fusable_keeps_its_meaning(forward):
    torch.manual_seed(0)
    conv, x = nn.Conv2d(4, 4, 3, padding=1).requires_grad_(False), torch.randn(2, 4, 5, 6)
    with torch.inference_mode():
        network = fusion.FusedNetwork(lambda x: forward(conv, x), torch.zeros_like(x[:1]), batch_size=2)
        torch.testing.assert_close(network(x), forward(conv, x))


TRANSLATED = {
    "residual": lambda: SSD300(2, "resnet18", input_size=(96, 64)),
    "squeeze-and-excitation": MODELS["squeeze-and-excitation"],
    "shared head": lambda: SSD300(2, "resnet10t", input_size=(224, 96), shared_head=True),
    "vgg": lambda: SSD300(2, input_size=(100, 76)),
    "relu6": lambda: SSD300(2, "mobilenetv2_035", input_size=(72, 104)),
    "silu": MODELS["silu"],
    "yolo": lambda: YOLOv1(2, [[3, 8, 2, 1], "M", [3, 8, 2, 1]], head="conv", input_size=64, grid_size=4),
}


@pytest.mark.parametrize("build", TRANSLATED.values(), ids=TRANSLATED)
def test_onnx_runtime_gives_the_models_outputs(build, monkeypatch):
    pytest.importorskip("onnxruntime")
    monkeypatch.delattr(fusion, "fuse")
    torch.manual_seed(0)
    model = build()
    images = pixels(4, *model.framing.size)
    with_statistics(model, images)
    with torch.inference_mode():
        network = fusion.FusedNetwork(model, images[:1], batch_size=1)
        torch.testing.assert_close(network(images), model(images), atol=2e-3, rtol=2e-3)


def changed_under_a_view(x):
    view = x.flatten(1)
    x.relu_()
    return view


@pytest.mark.parametrize(
    "forward",
    [
        changed_under_a_view,
        lambda x: torch.add(x, x, alpha=3),
        lambda x: x.mean((2, 3)),
        lambda x: x.double(),
        lambda x: F.interpolate(x, (9, 9)),
        lambda x: F.interpolate(x, (12, 12), mode="bilinear"),
        lambda x: F.max_pool2d(x, 2, stride=2, padding=1, ceil_mode=True),
        F.gelu,
    ],
)
def test_what_onnx_could_get_wrong_is_left_to_pytorch(forward):
    pytest.importorskip("onnxruntime")
    images, shift = pixels(1, 6, 6), torch.tensor(-100.0)

    def network(images):
        return forward(images.to(torch.float32) + shift)

    with torch.inference_mode():
        with pytest.raises(NotRecordable):
            OnnxReplay(record(network, images))
        torch.testing.assert_close(fusion.FusedNetwork(network, images, batch_size=1)(images), network(images))


def unseen(x):
    y = F.conv2d(x, torch.ones(1, 3, 1, 1))
    with torch._C.DisableTorchFunction():  # as in a compiled extension
        hidden = y * 2
    return hidden + y


@pytest.mark.parametrize(
    "network",
    [
        lambda x: x if x.sum() > 0 else -x,
        lambda x: torch.zeros(1, 3, 2, 2).add_(x),
        lambda x: F.conv2d(x, x),
        unseen,
    ],
)
def test_a_network_that_a_replay_would_falsify_is_refused(network):
    with pytest.raises(NotRecordable):
        record(network, torch.zeros(1, 3, 2, 2))


def test_a_model_that_cannot_be_recorded_runs_as_it_is():
    model = colour_detector()
    model.backbone.register_forward_pre_hook(lambda _, inputs: inputs[0] / max(float(inputs[0].max()), 0.1))
    found = Predictor(model, precision="float32")(scene((1, 1, tuple(value // 3 for value in RED))))
    assert found.scores.tolist() == pytest.approx([1], abs=0.01)
