"""A run that fastdet 0.1.1 wrote, and stopped within an epoch."""

import json
import shutil
from pathlib import Path

import pytest
from torch.testing import assert_close

import fastdet
from fastdet.errors import FastdetError
from fastdet.models import load_model, save_model
from fastdet.models.tensor_files import read_tensors, write_tensors
from fastdet.pixel_format import PixelFormat
from python_tests.training.format_1.write_files import results
from python_tests.training.small import write_squares

FOLDER = Path(__file__).with_name("format_1")
EXPECTED = json.loads((FOLDER / "expected.json").read_text())
OLD_RULES = PixelFormat((0, 65535), fourth_band_is_alpha=True)


@pytest.fixture
def old_run(run):
    assert read_tensors(FOLDER / "run/state.safetensors").description["format_version"] == 1
    return shutil.copytree(FOLDER / "run", run)


@pytest.fixture
def data(tmp_path):
    return write_squares(tmp_path / "squares")


def test_its_model_gives_the_same_results_also_once_saved_again(old_run, data, tmp_path):
    model = load_model(old_run)
    assert (model.min_score, model.max_detections, model.pixel_format) == (0.5, 200, OLD_RULES)
    save_model(model, tmp_path / "again.safetensors")
    for path in (old_run, tmp_path / "again.safetensors"):
        assert_close(results(path, data), EXPECTED["results"], rtol=1e-4, atol=1e-4)


def test_it_resumes_as_it_would_have_gone_on(old_run, data):
    result = fastdet.train(data, old_run, resume=True, progress=False)
    assert [row.train_loss for row in result.history] == pytest.approx(EXPECTED["unbroken_losses"], rel=1e-3)
    assert read_tensors(old_run / "state.safetensors").description["format_version"] == 2
    assert len(fastdet.train(data, old_run, resume=True, epochs=41, progress=False).history) == 41
    state = read_tensors(old_run / "state.safetensors").description
    assert state["model"]["preprocessing"]["pixel_range"] == [0, 65535]


def test_it_resumes_without_an_image_but_not_on_other_objects(old_run, data, tmp_path):
    with pytest.raises(FastdetError, match="other data"):
        fastdet.train(write_squares(tmp_path / "other", ("green", "red")), old_run, resume=True, progress=False)
    for file in (data / "train").glob("3.*"):
        file.unlink()
    assert len(fastdet.train(data, old_run, resume=True, progress=False).history) == 40


def test_it_resumes_although_repeated_boxes_are_now_dropped(old_run, data):
    file = data / "val/0.xml"
    box = file.read_text().removeprefix("<annotation>").removesuffix("</annotation>")
    file.write_text(f"<annotation>{box * 2}</annotation>")
    tensors, description = read_tensors(old_run / "state.safetensors")
    write_tensors(old_run / "state.safetensors", tensors, description | {"fingerprint": "with the repeat"})
    assert len(fastdet.train(data, old_run, resume=True, progress=False).history) == 40
