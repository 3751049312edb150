import huggingface_hub
import pytest
import timm
import torch
from safetensors.torch import save_file
from torch.testing import assert_close

from fastdet.errors import FastdetError
from fastdet.models import SSD300, YOLOv1, pretrained
from fastdet.models.vgg import SEQUENTIAL_INDICES
from python_tests.models.small import TIMM_BACKBONE, random_images


@pytest.mark.parametrize("name", ["test_efficientnet", "test_convnext", "test_vit", "test_mambaout", "hrnet_w18_small"])
def test_timm_families_work_in_both_detectors(name):
    ssd, yolo = SSD300(2, name), YOLOv1(2, name, input_size=64, grid_size=2)
    ssd.freeze(4)
    outputs = ssd(random_images(ssd))
    assert outputs.offsets.shape == (2, len(ssd.priors), 4)
    assert ssd.priors[-1, :2].tolist() == [0.5, 0.5]
    outputs.logits.sum().backward()
    assert all((own.grad is not None) == own.requires_grad for own in ssd.parameters())
    assert yolo(random_images(yolo)).shape == (2, 2, 2, 12)


@pytest.mark.parametrize("name", [TIMM_BACKBONE, "test_convnext"])
def test_a_classifiers_file_gives_its_features(tmp_path, name):
    classifier = timm.create_model(name).eval()
    save_file(classifier.state_dict(), tmp_path / "classifier.safetensors")
    model = YOLOv1(1, name, pretrained=tmp_path / "classifier.safetensors", input_size=64).eval()
    images = torch.randn(1, 3, 64, 64)
    assert_close(model.backbone(images)[-1], classifier.forward_features(images))
    assert model.normalization.mean == [255 * mean for mean in classifier.pretrained_cfg["mean"]]


@pytest.mark.parametrize("backbone", ["vgg16", TIMM_BACKBONE])
def test_another_backbones_file_is_refused(tmp_path, backbone):
    save_file({"conv1.weight": torch.zeros(1)}, tmp_path / "other.safetensors")
    with pytest.raises(FastdetError, match=rf"other\.safetensors.*{backbone}"):
        SSD300(1, backbone, pretrained=tmp_path / "other.safetensors")


def test_a_deeper_models_file_is_not_loaded_in_part(tmp_path):
    save_file(timm.create_model(TIMM_BACKBONE, layers=(1, 2, 1, 1)).state_dict(), tmp_path / "deeper.safetensors")
    with pytest.raises(FastdetError, match=r"deeper\.safetensors.*layer2\.1\."):
        SSD300(1, TIMM_BACKBONE, pretrained=tmp_path / "deeper.safetensors")


def test_a_fine_tuned_transformers_file_gets_its_positions_resampled(tmp_path):
    classifier = timm.create_model("test_vit", num_classes=7)
    save_file(classifier.state_dict(), tmp_path / "vit.safetensors")
    ours = SSD300(1, "test_vit", pretrained=tmp_path / "vit.safetensors").backbone.net.model
    assert_close(ours.pos_embed, timm.layers.resample_abs_pos_embed(classifier.pos_embed, [20, 20]))
    assert_close(ours.blocks.state_dict(), classifier.blocks.state_dict())


def test_a_file_loads_into_a_backbone_that_timm_reads_through_hooks(tmp_path):
    weights = timm.create_model("legacy_xception", num_classes=0).state_dict()
    save_file(weights, tmp_path / "xception.safetensors")
    model = YOLOv1(1, "legacy_xception", pretrained=tmp_path / "xception.safetensors", input_size=32)
    assert_close(model.backbone.net.body.state_dict(), weights)


def test_weights_that_cannot_be_resized_are_no_network_failure(monkeypatch):
    weights = {"blocks.0.norm1.weight": torch.zeros(1)}
    monkeypatch.setattr(timm.models._builder, "load_state_dict_from_hf", lambda *_, **__: weights)
    with pytest.raises(FastdetError, match="cannot fit the pretrained weights of test_vit to images of 300 x 300"):
        SSD300(1, "test_vit", pretrained=True)


def test_attention_caches_never_outlive_their_weights(monkeypatch):
    class Caching(torch.nn.Identity):
        """As LeViT's attention in timm 1.0.20."""

        is_cached = False

        def forward(self, features):
            self.is_cached = not self.training
            return features

        def train(self, mode=True):
            self.is_cached &= not mode
            return super().train(mode)

    net = timm.create_model(TIMM_BACKBONE, features_only=True)
    net.act1 = Caching()
    monkeypatch.setattr(timm, "create_model", lambda *_, **__: net)
    model = YOLOv1(1, TIMM_BACKBONE, input_size=32)
    assert not net.act1.is_cached
    model.eval()(random_images(model))
    assert net.act1.is_cached
    model.eval()
    assert not net.act1.is_cached


@pytest.mark.parametrize("name", ["resnet17", "resnet18.no_such_tag"])
def test_an_unknown_backbone_is_named(name):
    with pytest.raises(FastdetError, match=f"Unknown backbone '{name}'"):
        SSD300(1, name)


@pytest.mark.parametrize("backbone", ["vgg16", TIMM_BACKBONE])
def test_a_failed_download_says_what_to_do(monkeypatch, backbone):
    def fail(*_, **__):
        raise ConnectionError("no route")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fail)
    monkeypatch.setattr(timm.models._builder, "load_pretrained", fail)
    with pytest.raises(FastdetError, match=r"no route.*--weights.*--no-pretrained"):
        SSD300(1, backbone, pretrained=True)


def convolutions(model):
    return [model.backbone.get_submodule(name) for name in model.backbone.convolution_names()]


def numbered_like(layers):
    """Each convolution filled with its place in the usual nn.Sequential."""
    return {
        f"{index}.{kind}": torch.tensor(float(index)).expand_as(getattr(layer, kind))
        for index, layer in zip(SEQUENTIAL_INDICES, layers, strict=True)
        for kind in ("weight", "bias")
    }


@pytest.fixture(scope="module")
def numbered():
    with torch.device("meta"):
        layers = convolutions(SSD300(1))
    return numbered_like(layers)


def test_reducedfc_loads_with_its_own_normalization(tmp_path, numbered):
    torch.save(numbered, tmp_path / "vgg16_reducedfc.pth", _use_new_zipfile_serialization=False)
    model = SSD300(1, pretrained=tmp_path / "vgg16_reducedfc.pth")
    assert [layer.weight.mean().item() for layer in convolutions(model)] == list(SEQUENTIAL_INDICES)
    assert model.normalization == ([123, 117, 104], [1, 1, 1])


def test_timms_vgg16_gives_subsampled_classifier_layers(monkeypatch, numbered):
    units, taps = torch.arange(4096.0), torch.arange(49.0).view(7, 7)
    weights = {f"features.{key}": value for key, value in numbered.items() if not key.startswith(("31", "33"))} | {
        "pre_logits.fc1.weight": (100 * units.view(-1, 1, 1, 1) + taps).expand(4096, 512, 7, 7),
        "pre_logits.fc1.bias": units,
        "pre_logits.fc2.weight": units.view(1, -1, 1, 1).expand(4096, 4096, 1, 1),
        "pre_logits.fc2.bias": units,
    }
    with torch.device("meta"):
        real = timm.create_model("vgg16.tv_in1k")
    assert all(real.state_dict()[key].shape == value.shape for key, value in weights.items())
    monkeypatch.setattr(pretrained, "download_vgg16", lambda: weights)
    model = SSD300(1, pretrained=True)
    *_, fc6, fc7 = convolutions(model)
    assert fc6.weight[1, 0].tolist() == [[400, 403, 406], [421, 424, 427], [442, 445, 448]]
    assert fc7.weight[0, :3].flatten().tolist() == fc7.bias[:3].tolist() == [0, 4, 8]
    assert model.normalization.std == pytest.approx([255 * std for std in real.pretrained_cfg["std"]])
