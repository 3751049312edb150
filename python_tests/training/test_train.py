import csv
import json

import cv2
import pytest
import torch
from torch.testing import assert_close

import fastdet
from fastdet.errors import FastdetError
from fastdet.evaluation import evaluate
from fastdet.models import SSD300, load_model
from fastdet.training import loop
from fastdet.training.validation import Validation
from python_tests.models.small import TIMM_BACKBONE
from python_tests.training.small import tensors_of, write_squares


def test_a_run_learns_and_leaves_its_files(tmp_path, run, capsys):
    data = write_squares(tmp_path / "data", train=96, val=24)
    shape = {"model": "yolov1", "backbone": "tiny", "input_size": 64, "grid_size": 2}
    result = fastdet.train(data, run, epochs=21, precision="float32", workers=0, **shape)
    assert result.ap50 > 0.9
    assert evaluate(run, data, precision="float32").ap == pytest.approx(result.ap, abs=0.01)

    names = {"model.safetensors", "state.safetensors", "settings.json", "log.csv", "curves.png"}
    assert {path.name for path in run.iterdir()} == names
    assert cv2.imread(str(run / "curves.png")).std() > 0
    assert json.loads((run / "settings.json").read_text())["settings"]["optimizer"] == "adamw"
    rows = list(csv.DictReader((run / "log.csv").read_text().splitlines()))
    assert [int(row["epoch"]) for row in rows] == list(range(1, 22))
    assert [int(row["epoch"]) for row in rows if row["ap"]] == list(range(1, 22, 4))
    assert float(rows[-1]["train_loss"]) < float(rows[0]["train_loss"])
    output = capsys.readouterr()
    assert output.out == ""
    assert "AP50" in output.err


def test_ssd_trains_with_priors_fitted_to_the_data(squares, run, monkeypatch):
    fitted_to = []
    monkeypatch.setattr(loop, "plot_curves", lambda *_: None)
    monkeypatch.setattr(SSD300, "fit_priors", lambda _, boxes: fitted_to.append(len(boxes)))
    result = fastdet.train(squares, run, backbone=TIMM_BACKBONE, pretrained=False, epochs=2, workers=0, progress=False)
    assert fitted_to == [10]
    assert result.history[1].val_loss < result.history[0].val_loss
    assert isinstance(load_model(run), SSD300)


def test_a_seed_repeats_a_run_whatever_the_workers(train, tmp_path):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # workers take threads from torch, and sums depend on those
    try:
        for name, settings in {"a": {}, "b": {"workers": 2}, "c": {"seed": 1}}.items():
            train(tmp_path / name, epochs=2, **settings)
    finally:
        torch.set_num_threads(threads)
    a, b, c = (tensors_of(tmp_path / name) for name in "abc")
    assert_close(a, b, rtol=0, atol=0)
    assert not torch.equal(a["model"]["head.1.weight"], c["model"]["head.1.weight"])


def test_the_best_model_is_kept_not_the_last(train, run, monkeypatch):
    scores, weights = iter([0.2, 0.6, 0.4]), []

    def score(_, model, *__):
        weights.append({name: tensor.clone() for name, tensor in model.state_dict().items()})
        return Validation(1.0, next(scores), 0.9)

    monkeypatch.setattr(loop.Validator, "__call__", score)
    result = train(epochs=3)
    assert (result.best_epoch, result.ap) == (2, 0.6)
    assert_close(load_model(run).state_dict(), weights[1], rtol=0, atol=0, check_stride=False)


def test_the_average_lags_behind_the_weights(train, run, after_step):
    seen = []
    after_step(lambda learner, _: seen.append(learner.model.head[-1].bias.detach().clone()))
    train(epochs=4)
    # Up to step 10 the window is one step; then it is 1.1 and 1.2 steps.
    expected = seen[9].lerp(seen[10], 1 / 1.1).lerp(seen[11], 1 / 1.2)
    assert_close(tensors_of(run)["state"]["average/head.4.bias"], expected, rtol=0, atol=1e-7)


@pytest.mark.parametrize(("clip", "norm"), [("clip_value", torch.inf), ("clip_norm", 2)])
def test_gradients_are_clipped(train, after_step, clip, norm):
    seen = []
    after_step(
        lambda learner, _: seen.append(torch.cat([own.detach().flatten() for own in learner.model.parameters()]))
    )
    plain = {"momentum": 0, "weight_decay": 0, "warmup": 0, "learning_rate": 1, "clip_norm": 0}
    train(epochs=1, recipe="paper", **(plain | {clip: 0.01}))
    assert (seen[1] - seen[0]).norm(norm) == pytest.approx(0.01, rel=1e-3)


def test_fine_tuning_keeps_what_the_classes_share(train, tmp_path):
    first = load_model(train(tmp_path / "first", epochs=1).model_path)
    data = write_squares(tmp_path / "other", classes=("blue", "red"))
    open_shape = dict.fromkeys(["model", "backbone", "input_size", "grid_size", "hidden"])
    second = load_model(
        train(data=data, weights=tmp_path / "first", epochs=1, learning_rate=0, **open_shape).model_path
    )
    assert (first.classes, second.classes) == (["green", "red"], ["blue", "red"])
    assert torch.equal(second.head[1].weight, first.head[1].weight)
    green_red, blue_red = (model.head[-1].weight.view(4, 12, -1)[:, :2] for model in (first, second))
    assert torch.equal(blue_red[:, 1], green_red[:, 1])
    assert not torch.equal(blue_red[:, 0], green_red[:, 0])
    for conflict in ({"grid_size": 3}, {"backbone": "tiny"}, {"model": "ssd300"}):
        with pytest.raises(FastdetError, match="was asked for"):
            train(tmp_path / "third", weights=tmp_path / "first", **conflict)


def test_a_classes_file_sets_the_order(train, tmp_path):
    (tmp_path / "classes.yaml").write_text("classes: [Red, blue, green]")
    assert train(epochs=1, classes=tmp_path / "classes.yaml").classes == ["Red", "blue", "green"]


def test_validation_can_be_spaced_out(train):
    history = train(epochs=5, validate_every=3).history
    assert [row.epoch for row in history if row.ap is not None] == [1, 3, 5]


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"model": "ssd300"}, "only for --model yolov1"), ({"weights": "absent.pth"}, r"absent\.pth")],
)
def test_a_run_that_cannot_start_leaves_nothing(train, run, settings, message):
    with pytest.raises(FastdetError, match=message):
        train(run / "deep" / "inside", **settings)
    assert not run.exists()


def test_sgd_trains_after_the_loss_scaler_has_skipped_its_first_step(train, after_step, monkeypatch):
    scales = []
    after_step(lambda learner, _: scales.append(learner.state()[1]["scale"]))
    monkeypatch.setattr(torch, "empty_like", lambda like: torch.full_like(like, torch.nan))  # as used memory may hold
    history = train(epochs=12, recipe="paper", precision="float16", augmentation="none").history
    assert scales[0] < 2**16
    assert history[-1].train_loss < history[0].train_loss / 2
