"""Inputs of other sizes and shapes than the papers'."""

import pytest
import torch

from fastdet.errors import FastdetError
from fastdet.framing import Framing
from fastdet.models import SSD300, YOLOv1, load_model, save_model
from python_tests.models.small import BODY, TIMM_BACKBONE


def test_vgg16_at_512_is_the_papers_ssd512():
    with torch.device("meta"):
        model = SSD300(20, input_size=512)
        outputs = model(torch.zeros(1, 3, 512, 512))
    assert outputs.logits.shape == (1, 24_564, 21)
    assert model.prior_layout.maps == (64, 32, 16, 8, 4, 2, 1)
    assert model.prior_layout.steps == (8, 16, 32, 64, 128, 256, 512)
    assert model.prior_layout.sizes == (35.84, 76.8, 153.6, 230.4, 307.2, 384.0, 460.8, 537.6)
    assert model.neck.extras[-1][1].kernel_size == (4, 4)


@pytest.mark.parametrize("backbone", ["vgg16", TIMM_BACKBONE])
@pytest.mark.parametrize("size", [(64, 64), (75, 131), (640, 384), (96, 1000)])
def test_there_is_a_prior_for_each_output(backbone, size):
    with torch.device("meta"):
        model = SSD300(1, backbone, input_size=size)
        assert model(torch.zeros(2, 3, size[1], size[0])).offsets.shape == (2, len(model.priors), 4)


def test_priors_are_square_in_pixels_and_run_along_rows():
    model = SSD300(1, TIMM_BACKBONE, input_size="256x64")
    pixels = model.priors * torch.tensor([256, 64] * 2)
    side = 30 * 128 / 300
    expected = [[4, 4, side, side], [12, 4, side, side], [4, 12, side, side]]
    torch.testing.assert_close(pixels[[0, 4, 4 * 32]], torch.tensor(expected))


@pytest.mark.parametrize(
    "build",
    [
        lambda: SSD300(1, TIMM_BACKBONE, input_size=(160, 64)),
        lambda: SSD300(1, "test_vit", input_size=(160, 64)),
        lambda: YOLOv1(1, TIMM_BACKBONE, input_size=(160, 64), grid_size=2),
        lambda: YOLOv1(1, BODY, input_size=(160, 64), grid_size=2, hidden=4),
    ],
)
@pytest.mark.parametrize("framing", [Framing((160, 64), keep_aspect=True), Framing((160, 64), False, (500, 200), 0.3)])
def test_the_model_file_keeps_the_framing(build, framing, tmp_path):
    model, images = build().eval(), torch.rand(1, 3, 64, 160) * 255
    model.framing = framing
    save_model(model, tmp_path / "model.safetensors")
    loaded = load_model(tmp_path / "model.safetensors")
    assert (loaded.input_size, loaded.framing, loaded.with_classes(["a", "b"]).framing) == ((160, 64), framing, framing)
    torch.testing.assert_close(loaded.candidates(loaded(images)), model.candidates(model(images)))


def test_impossible_sizes():
    with pytest.raises(FastdetError, match="from 64 to 4,096"):
        SSD300(1, input_size=32)
    with pytest.raises(FastdetError, match=r"inputs of \(64, 64\)"):
        SSD300(1, TIMM_BACKBONE, input_size=64).framing = Framing((128, 128))
