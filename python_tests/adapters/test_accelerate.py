"""What all hosts share."""

import pytest
import torch
import torchvision
from torch import nn

import fastdet
from fastdet.adapters import UnsupportedModelError
from fastdet.adapters.checks import require_inherited, require_same, trial


@pytest.mark.parametrize("call", [fastdet.accelerate, fastdet.restore])
def test_unknown_models_are_named(call):
    with pytest.raises(UnsupportedModelError, match="Linear is not a model of"):
        call(nn.DataParallel(nn.Linear(1, 1)))
    with pytest.raises(UnsupportedModelError, match=r"must be a torch\.nn\.Module, not str"):
        call("yolo11n.pt")
    with pytest.raises(UnsupportedModelError, match=r"If model\.inner is the detector, pass that"):
        call(nn.ModuleDict({"inner": torchvision.ops.FrozenBatchNorm2d(1)}))


def test_overridden_methods_are_named():
    class Renamed(nn.ReLU):
        pass

    class Changed(nn.ReLU):
        def forward(self, x):
            return x

    patched = nn.ReLU()
    patched.forward = abs
    require_inherited(Renamed(), nn.ReLU, "forward")
    for module in (Changed(), patched):
        with pytest.raises(UnsupportedModelError, match=r"overrides ReLU\.forward"):
            require_inherited(module, nn.ReLU, "extra_repr", "forward")
    with pytest.raises(UnsupportedModelError, match="has a Tanh"):
        require_inherited(nn.Tanh(), nn.ReLU)


def test_a_trial_is_the_same_anywhere_and_leaves_random_numbers_alone():
    def product():
        with trial():
            return torch.rand(2, 2, requires_grad=True) @ torch.rand(2, 2)

    expected = product()
    torch.rand(1)
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        result = product()
    assert result.requires_grad
    assert torch.equal(result, expected)
    assert torch.equal(torch.get_rng_state(), state)


def test_another_result_names_the_host_version():
    require_same({"a": torch.ones(1)}, {"a": torch.ones(1) + 1e-6}, host="torchvision", part="loss")
    with pytest.raises(UnsupportedModelError, match=r"torchvision \d.* computes this model's loss"):
        require_same({"a": torch.ones(1)}, {"a": torch.ones(1) + 1e-3}, host="torchvision", part="loss")
