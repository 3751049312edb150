import argparse

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torchvision.models import VGG16_Weights
from torchvision.models.detection import SSD300_VGG16_Weights, ssd300_vgg16

from fastdet.errors import FastdetError
from fastdet.models import SSD300, PriorLayout, load_model
from fastdet.models.foreign import _TORCHVISION
from python_tests.models.small import random_images


@pytest.fixture(scope="module")
def peer():
    torch.manual_seed(0)
    model = ssd300_vgg16(weights_backbone=None, num_classes=21).eval().requires_grad_(False)
    for parameter in model.parameters():
        if parameter.ndim == 1:  # else all biases and scales are alike, and their order could not be wrong
            parameter.add_(torch.randn_like(parameter))
    return model


def run_peer(peer, images):
    inputs, _ = peer.transform(list(images / 255))
    features = list(peer.backbone(inputs.tensors).values())
    heads = peer.head(features)
    return (heads["bbox_regression"], heads["cls_logits"]), peer.anchor_generator(inputs, features)[0]


def assert_same_outputs(ours, theirs):
    for own, other in zip(ours, theirs, strict=True):
        assert_close(own, other, rtol=0, atol=1e-5 * float(other.abs().max()))


@torch.no_grad()
def test_torchvisions_weights_give_its_outputs_and_priors(tmp_path, peer):
    wrapped = {"model": {f"module.{key}": value for key, value in peer.state_dict().items()}, "epoch": 3}
    wrapped["args"] = argparse.Namespace(lr=0.002)  # as its training script saves
    torch.save(wrapped, tmp_path / "checkpoint.pth")
    model = load_model(tmp_path / "checkpoint.pth")
    images = random_images(model, 1)
    outputs, corners = run_peer(peer, images)
    assert_same_outputs(model(images), outputs)
    centres, sizes = (300 * model.priors).split(2, dim=1)
    assert_close(torch.cat([centres - sizes / 2, centres + sizes / 2], dim=1), corners, rtol=0, atol=1e-4)


def as_ssd_pytorch(peer):
    """The same network under ssd.pytorch's names, paired in the order in which the layers run."""
    names = [f"vgg.{index}" for index in (0, 2, 5, 7, 10, 12, 14, 17, 19, 21, 24, 26, 28, 31, 33)]
    names += [f"{part}.{i}" for part, count in (("extras", 8), ("conf", 6), ("loc", 6)) for i in range(count)]
    layers = [layer for layer in peer.modules() if isinstance(layer, nn.Conv2d)]
    return {"L2Norm.weight": peer.backbone.scale_weight.detach()} | {
        f"{name}.{kind}": tensor
        for name, layer in zip(names, layers, strict=True)
        for kind, tensor in layer.state_dict().items()
    }


@torch.no_grad()
def test_ssd_pytorchs_weights_get_the_papers_priors_and_voc_names(tmp_path, peer):
    torch.save(as_ssd_pytorch(peer), tmp_path / "ssd300.pth", _use_new_zipfile_serialization=False)
    model = load_model(tmp_path / "ssd300.pth")
    images = random_images(model, 1)
    shift = 255 * torch.tensor(peer.transform.image_mean) - torch.tensor([123, 117, 104])
    assert_same_outputs(model(images), run_peer(peer, images + shift.view(3, 1, 1))[0])
    assert model.prior_layout == PriorLayout()
    assert (model.classes[0], model.classes[14], model.classes[-1]) == ("aeroplane", "person", "tvmonitor")


def test_an_ssd512_is_not_loaded_in_part(tmp_path, peer):
    torch.save(as_ssd_pytorch(peer) | {"loc.6.weight": torch.zeros(16, 256, 3, 3)}, tmp_path / "ssd512.pth")
    with pytest.raises(FastdetError, match=r"ssd512\.pth.*lacks: loc\.6\.weight"):
        load_model(tmp_path / "ssd512.pth")


def test_a_checkpoint_that_lacks_a_layer_names_it(tmp_path):
    torch.save({"L2Norm.weight": torch.ones(512)}, tmp_path / "ssd300.pth")
    with pytest.raises(FastdetError, match=r"ssd300\.pth.*conf\.0\.bias"):
        load_model(tmp_path / "ssd300.pth")


def test_the_coco_names_are_torchvisions():
    ours = ["N/A" if name.startswith("unused") else name for name in _TORCHVISION.usual_classes]
    assert ours == SSD300_VGG16_Weights.COCO_V1.meta["categories"][1:]


def test_ssd_pytorch_has_its_coco_priors_unless_there_are_21_columns(tmp_path, peer):
    weights = {
        key: own[: len(own) // 7] if key.startswith("conf") else own for key, own in as_ssd_pytorch(peer).items()
    }
    torch.save(weights, tmp_path / "ssd300.pth")
    model = load_model(tmp_path / "ssd300.pth")
    assert (model.num_classes, model.prior_layout) == (2, PriorLayout(sizes=(21, 45, 99, 153, 207, 261, 315)))
    assert load_model(tmp_path / "ssd300.pth", priors={"sizes": PriorLayout().sizes}).prior_layout == PriorLayout()


def test_torchvisions_caffe_features_get_caffes_input_and_a_fresh_classifier(tmp_path, peer):
    convolutions = [layer for layer in peer.backbone.modules() if isinstance(layer, nn.Conv2d)][:13]
    indices = (0, 2, 5, 7, 10, 12, 14, 17, 19, 21, 24, 26, 28)
    weights = {
        f"features.{index}.{kind}": tensor
        for index, layer in zip(indices, convolutions, strict=True)
        for kind, tensor in layer.state_dict().items()
    }
    for index, inputs in ((0, 25088), (3, 4096)):
        weights[f"classifier.{index}.weight"] = torch.tensor(torch.nan).expand(4096, inputs)
        weights[f"classifier.{index}.bias"] = torch.full((4096,), torch.nan)
    torch.save(weights, tmp_path / "vgg16_features.pth")
    model = SSD300(1, pretrained=tmp_path / "vgg16_features.pth")
    transform = VGG16_Weights.IMAGENET1K_FEATURES.transforms()
    assert_close(torch.tensor(model.normalization), 255 * torch.tensor([transform.mean, transform.std]))
    assert_close(model.backbone.layers[0].weight, convolutions[0].weight)
    assert all(weight.isfinite().all() for weight in model.parameters())
