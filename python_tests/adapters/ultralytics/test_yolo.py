"""A `YOLO` object, through Ultralytics' own entry points."""

import copy
import csv
import pickle
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image

import fastdet
from fastdet.adapters import UnsupportedModelError
from python_tests.adapters.ultralytics.test_loss import HAS_YOLO26

ultralytics = pytest.importorskip("ultralytics")
detect = pytest.importorskip("ultralytics.models.yolo.detect")

SIDE = 64
# Three strides in a few layers, which keeps training quick.
NETWORK = """
nc: 3
end2end: {two_heads}
reg_max: {bins}
backbone: [[-1, 1, Conv, [8, 8, 8, 0]], [-1, 1, Conv, [8, 3, 2]], [-1, 1, Conv, [8, 3, 2]]]
head: [[[0, 1, 2], 1, Detect, [nc]]]
"""


@pytest.fixture
def images():
    return list(np.random.default_rng(0).integers(256, size=(4, SIDE, SIDE, 3), dtype=np.uint8))


@pytest.fixture
def run(tmp_path, images):
    """The arguments of a run on four images."""
    for folder in ("images", "labels"):
        (tmp_path / folder).mkdir()
    for index, image in enumerate(images):
        Image.fromarray(image).save(tmp_path / f"images/{index}.png")
        (tmp_path / f"labels/{index}.txt").write_text(f"{index % 3} 0.43 0.41 0.4 0.45\n1 0.6 0.7 0.3 0.{index + 1}")
    (tmp_path / "data.yaml").write_text(f"path: {tmp_path}\ntrain: images\nval: images\nnames: [a, b, c]")
    return {"data": str(tmp_path / "data.yaml"), "project": tmp_path, "imgsz": SIDE, "plots": False, "device": "cpu"}


@pytest.fixture
def training(run):
    return run | {"epochs": 3, "batch": 4, "nbs": 4, "amp": False, "mosaic": 0, "deterministic": False}


@pytest.fixture
def new_model(tmp_path):
    def build(two_heads=False):
        if two_heads and not HAS_YOLO26:
            pytest.skip("YOLO26 came with Ultralytics 8.4")
        path = tmp_path / "small.yaml"
        path.write_text(NETWORK.format(two_heads=two_heads, bins=1 if two_heads else 4))
        torch.manual_seed(0)
        model = ultralytics.YOLO(path)
        # So that scores and boxes differ from point to point.
        for name, weight in model.model.named_parameters():
            if weight.ndim == 4 and "dfl" not in name:
                torch.nn.init.kaiming_normal_(weight)
                weight.data *= 1.5
        return model

    return build


def predictions(model, images, **settings):
    return [result.boxes.data for result in model.predict(images, imgsz=SIDE, device="cpu", **settings)]


def test_predictions_are_the_hosts_under_changing_settings(new_model, images, calls):
    ours, theirs = new_model(), new_model()
    predictions(ours, images)  # It already has a predictor.
    fastdet.accelerate(ours)
    seen = set()
    for settings in ({}, {"iou": 0.2}, {"conf": 0.02}, {"max_det": 3}, {"classes": [0]}, {"agnostic_nms": True}):
        # Older releases remember the settings of the call before.
        settings = {"conf": 0.002, "iou": 0.4, "max_det": 300, "classes": None} | settings
        calls.clear()
        found, wanted = predictions(ours, images, **settings), predictions(theirs, images, **settings)
        torch.testing.assert_close(found, wanted)
        assert calls["multiclass_nms"] == 1
        seen.add(sum(map(len, wanted)))
    assert len(seen - {0}) == 6, "each setting should matter"
    torch.testing.assert_close(predictions(ours, images, conf=1.0), [torch.empty(0, 6)] * 4)


@pytest.mark.parametrize("nms", [None, False], ids=["one to many", "end to end"])
def test_either_head_of_yolo26_predicts(new_model, images, calls, nms):
    ours = fastdet.accelerate(new_model(two_heads=True))
    calls.clear()
    found, wanted = (predictions(model, images, nms=nms, conf=0.002) for model in (ours, new_model(two_heads=True)))
    torch.testing.assert_close(found, wanted)
    assert len(found[0]) > 0
    assert calls["multiclass_nms"] == (nms is None)


@pytest.mark.parametrize("settings", [{}, {"single_cls": True, "iou": 0.3}, {"conf": 0.01, "max_det": 20}])
def test_validation_is_the_hosts(new_model, run, calls, settings):
    results = []
    for model in (fastdet.accelerate(new_model()), new_model()):
        calls.clear()
        stats = {}
        model.add_callback("on_val_batch_end", lambda run, kept=stats: kept.update(copy.deepcopy(run.metrics.stats)))
        metrics = model.val(**run, **settings).results_dict
        results.append((calls["multiclass_nms"], metrics, [stats[name] for name in ("tp", "conf", "pred_cls")]))
    assert [result[0] for result in results] == [1, 0]
    assert len(results[1][2][1][0]) > 5
    torch.testing.assert_close(results[0][1:], results[1][1:])


def losses(model):
    with model.trainer.csv.open() as file:
        return [[float(row[name]) for name in row if "loss" in name] for row in csv.DictReader(file)]


def mentions_fastdet(checkpoint):
    with zipfile.ZipFile(checkpoint) as archive:
        return any(b"cfastdet" in archive.read(name) for name in archive.namelist() if name.endswith(".pkl"))


@pytest.mark.parametrize("two_heads", [False, True])
def test_training_is_the_hosts_and_its_checkpoints_are_plain(new_model, training, calls, tmp_path, two_heads):
    ours, theirs = fastdet.accelerate(new_model(two_heads)), new_model(two_heads)
    counts = []
    ours.add_callback("on_train_epoch_start", lambda trainer: calls.clear())
    ours.add_callback("on_model_save", lambda trainer: counts.append(dict(calls)))
    for model in (ours, theirs):
        model.train(**training, save_period=1, **{"cls_pw": 0.5} if HAS_YOLO26 else {})
    torch.testing.assert_close(losses(ours), losses(theirs), rtol=1e-3, atol=1e-4)
    # One batch of training and one of validation.
    assert counts[-1] == {"task_aligned_loss": 4 if two_heads else 2, "multiclass_nms": 1}

    assert "init_criterion" in vars(ours.model)
    ours.save(ours.trainer.wdir / "saved.pt")
    checkpoints = list(ours.trainer.wdir.glob("*.pt"))
    assert len(checkpoints) == 6
    assert not any(map(mentions_fastdet, checkpoints))

    resumed = []
    for prepare, model in ((fastdet.accelerate, ours), (lambda model: model, theirs)):
        resumed.append(prepare(ultralytics.YOLO(model.trainer.wdir / "epoch0.pt")))
        resumed[-1].train(resume=True)
    torch.testing.assert_close(*map(losses, resumed), rtol=1e-3, atol=1e-4)
    assert "init_criterion" in vars(resumed[0].trainer.model)


def test_a_process_that_gets_only_the_trainers_class_is_accelerated(new_model, training, calls):
    model = fastdet.accelerate(new_model())
    trainer_class, network = pickle.loads(pickle.dumps((model.task_map["detect"]["trainer"], model.model)))
    trainer = trainer_class(overrides=training | {"model": model.cfg, "epochs": 1})
    trainer.model = network
    calls.clear()
    trainer.train()
    assert calls["task_aligned_loss"] >= 2


def test_a_student_is_accelerated_and_saved(new_model, training, calls, tmp_path):
    new_model().save(tmp_path / "teacher.pt")
    model = fastdet.accelerate(new_model(two_heads=True))
    model.add_callback("on_train_batch_start", lambda trainer: calls.clear())
    model.add_callback("on_train_batch_end", lambda trainer: calls.update(training=calls["task_aligned_loss"]))
    model.train(**training | {"epochs": 2}, distill_model=str(tmp_path / "teacher.pt"), save_period=1)
    assert calls["training"] == 2
    assert not mentions_fastdet(model.trainer.wdir / "epoch0.pt")


class OwnValidator(detect.DetectionValidator):
    def postprocess(self, preds):
        return super().postprocess(preds)[:1]


def test_own_classes_are_kept_or_refused(new_model, run, training, calls):
    class OwnTrainer(detect.DetectionTrainer):
        def preprocess_batch(self, batch):
            calls["own"] += 1
            return super().preprocess_batch(batch)

    model = fastdet.accelerate(new_model())
    calls.clear()
    model.train(trainer=OwnTrainer, **training | {"epochs": 1})
    assert calls.keys() == {"own", "task_aligned_loss", "multiclass_nms"}
    with pytest.raises(UnsupportedModelError, match=r"OwnValidator overrides DetectionValidator\.postprocess"):
        model.val(validator=OwnValidator, **run)
    with pytest.raises(UnsupportedModelError, match="ClassificationTrainer"):
        model.train(trainer=ultralytics.models.yolo.classify.ClassificationTrainer, **training)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning")
def test_export_is_the_hosts(new_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    image, outputs = torch.rand(1, 3, SIDE, SIDE), []
    for model in (fastdet.accelerate(new_model()), new_model()):
        outputs.append(torch.jit.load(model.export(format="torchscript", imgsz=SIDE))(image))
    torch.testing.assert_close(*outputs)


def test_copies_stay_accelerated_and_restoring_undoes_all(new_model, images, calls):
    model = fastdet.accelerate(fastdet.accelerate(new_model()))
    twin = copy.deepcopy(model)
    predictions(model, images)
    fastdet.restore(model)
    assert (type(model), type(model.predictor)) == (ultralytics.YOLO, detect.DetectionPredictor)
    assert "init_criterion" not in vars(model.model)
    calls.clear()
    predictions(twin, images)
    assert calls == {"multiclass_nms": 1}


@pytest.mark.parametrize(
    ("name", "named"),
    [("yolo11n-pose", "pose"), ("yolo11n-seg", "segment"), ("yolo11n-obb", "obb"), ("yolo11n-cls", "classify")],
)
def test_other_tasks_are_refused(name, named):
    model = ultralytics.YOLO(f"{name}.yaml")
    with pytest.raises(UnsupportedModelError, match=named):
        fastdet.accelerate(model)
    with pytest.raises(UnsupportedModelError, match=type(model.model).__name__):
        fastdet.accelerate(model.model)
    assert type(model) is ultralytics.YOLO


@pytest.mark.parametrize(
    ("wrapper", "network"),
    [("RTDETR", "RTDETRDetectionModel"), ("YOLOWorld", "WorldModel"), ("YOLOE", "YOLOEModel")],
)
def test_other_families_are_refused(new_model, wrapper, network):
    model = new_model()
    model.__class__, model.model.__class__ = getattr(ultralytics, wrapper), getattr(ultralytics.nn.tasks, network)
    for part, named in ((model, wrapper), (model.model, network)):
        with pytest.raises(UnsupportedModelError, match=named):
            fastdet.accelerate(part)


def test_a_host_that_suppresses_differently_is_refused(new_model, monkeypatch):
    def one_class_a_box(*arguments, stock=ultralytics.utils.nms.non_max_suppression, **options):
        return stock(*arguments, **options | {"multi_label": False})

    monkeypatch.setattr("ultralytics.utils.nms.non_max_suppression", one_class_a_box)
    model = new_model()
    with pytest.raises(UnsupportedModelError, match="NMS"):
        fastdet.accelerate(model)
    assert type(model) is ultralytics.YOLO
    assert "init_criterion" not in vars(model.model)


@pytest.mark.parametrize(
    ("target", "replacement", "message"),
    [
        ("__version__", "8.3.99", r"8\.3\.200 or newer, not 8\.3\.99"),
        ("utils.loss.v8DetectionLoss.preprocess", lambda self: None, "does not know how .* calls this model's loss"),
    ],
)
def test_a_release_with_other_interfaces_is_refused(new_model, monkeypatch, target, replacement, message):
    model = new_model()
    monkeypatch.setattr(f"ultralytics.{target}", replacement)
    with pytest.raises(UnsupportedModelError, match=message):
        fastdet.accelerate(model)
