"""A `DetectionModel`: its loss, its copies and what is refused."""

import copy
import gc
import io
import pickle
import weakref
from functools import cache

import pytest
import torch
from torch.utils._pytree import tree_map

import fastdet
from benchmarks.ops import task_aligned as scenes
from fastdet.adapters import UnsupportedModelError

tasks = pytest.importorskip("ultralytics.nn.tasks")
host = pytest.importorskip("ultralytics.utils.loss")
Assigner = pytest.importorskip("ultralytics.utils.tal").TaskAlignedAssigner
get_cfg = pytest.importorskip("ultralytics.cfg").get_cfg

HEIGHT, WIDTH, CLASSES = 96, 128, 5
HAS_YOLO26 = hasattr(host, "E2ELoss")
since_8_4 = pytest.mark.skipif(not HAS_YOLO26, reason="needs Ultralytics 8.4")


@cache
def original(name):
    if name == "yolo26n" and not HAS_YOLO26:
        pytest.skip("YOLO26 came with Ultralytics 8.4")
    return tasks.DetectionModel(f"{name}.yaml", nc=CLASSES, verbose=False)


def network(name="yolo11n"):
    model = copy.deepcopy(original(name))
    model.args = get_cfg()
    return model


def pair(name="yolo11n"):
    return fastdet.accelerate(network(name)), network(name)


def make_batch(crowd=((0, 12), (4, 90))):
    """One image has no truths, and some truths are smaller than a cell."""
    boxes, labels = scenes.truths(3, crowd, CLASSES, HEIGHT, WIDTH)
    images, columns = (labels >= 0).nonzero().unbind(1)
    low, high = (boxes[images, columns] / torch.tensor([WIDTH, HEIGHT] * 2)).chunk(2, 1)
    return {
        "img": torch.rand(3, 3, HEIGHT, WIDTH),
        "batch_idx": images.float(),
        "cls": labels[images, columns, None].float(),
        "bboxes": torch.cat([(low + high) / 2, high - low], 1),
    }


def assert_same_loss(ours, theirs, batch=None):
    """On made-up outputs, since a new network gives nearly the same at every point."""
    batch, head = batch or make_batch(), theirs.model[-1]
    levels = [torch.empty(3, 0, HEIGHT // stride, WIDTH // stride) for stride in head.stride.int().tolist()]
    points = sum(level.shape[2] * level.shape[3] for level in levels)
    heads = [scenes.head_outputs(3, points, CLASSES, head.reg_max) for _ in range(1 + hasattr(head, "one2one_cv2"))]
    leaves = [output.requires_grad_() for outputs in heads for output in outputs]
    outputs = [{"boxes": distances, "scores": logits, "feats": levels} for distances, logits in heads]
    outputs = {"one2many": outputs[0], "one2one": outputs[1]} if len(outputs) == 2 else outputs[0]
    if not HAS_YOLO26:  # Until then, a head gave one map for each level.
        maps = torch.cat(leaves, 1).split([level.shape[2:].numel() for level in levels], 2)
        outputs = [own.unflatten(2, level.shape[2:]).contiguous() for own, level in zip(maps, levels, strict=True)]
    results = []
    for model in (ours, theirs):
        losses, items = model.loss(batch, outputs)
        results.append((losses, items, torch.autograd.grad(losses.sum(), leaves)))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


def is_accelerated(model, calls):
    batch = make_batch()
    model.loss(batch)  # A new criterion's trial would count too.
    calls.clear()
    model.loss(batch)
    return bool(calls)


@pytest.mark.parametrize("name", ["yolov8n", "yolo11n", "yolo26n", "yolov8n-p2"])
def test_losses_and_gradients_are_the_hosts(name, calls):
    ours, theirs = pair(name)
    assert_same_loss(ours, theirs)
    calls.clear()
    assert_same_loss(ours, theirs, make_batch(((0, 0), (4, 90))))
    assert calls["task_aligned_loss"] == (2 if name == "yolo26n" else 1)


def test_a_whole_step_gives_the_hosts_gradients():
    batch, results = make_batch(), []
    for model in pair():
        losses, items = model(batch)
        losses.sum().backward()
        results.append((items, model.model[0].conv.weight.grad))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3 * results[1][1].abs().max())


def test_settings_that_change_later_are_followed():
    ours, theirs = pair()
    for model in (ours, theirs):
        model.class_weights = torch.linspace(0.2, 3, CLASSES)
    assert_same_loss(ours, theirs)
    for model in (ours, theirs):
        model.args.box, model.args.cls, model.args.dfl = 1.0, 4.0, 0.3
        vars(model.criterion.assigner).update(topk=13, alpha=1.0, beta=2.0, stride_val=24, eps=1e-4)
    assert_same_loss(ours, theirs)


def test_yolo26_keeps_its_schedule_when_accelerated_on_the_way():
    ours, theirs = network("yolo26n"), network("yolo26n")
    for model in (ours, theirs):
        model.args.epochs = 5
        model.criterion = model.init_criterion()
        model.criterion.update()
    fastdet.accelerate(ours)
    for model in (ours, theirs):
        model.criterion.update()
    assert ours.criterion.o2m == pytest.approx(0.45)
    assert_same_loss(ours, theirs)


def test_autocast_and_compile():
    ours, theirs = pair()
    batch = make_batch()
    with torch.autocast("cpu", torch.bfloat16):
        outputs = theirs(batch["img"])
        found = ours.loss(batch, outputs)
    exact = tree_map(torch.Tensor.float, outputs)
    torch.testing.assert_close(found, theirs.loss(batch, exact), rtol=1e-4, atol=1e-5)
    ours.criterion = None
    torch.testing.assert_close(torch.compile(ours.loss, backend="eager")(batch, outputs), found)


@pytest.mark.parametrize("below", [0, 8])
def test_earlier_rules_for_tiny_truths_are_recognised(monkeypatch, below):
    def inside(self, points, boxes, is_truth):
        centres, sizes = (boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]
        reach = sizes.masked_fill(sizes < below, 16) / 2
        return ((points - centres[:, :, None]).abs() < reach[:, :, None]).all(3) & is_truth.bool()

    def initialize(self, *arguments, stock=Assigner.__init__, **options):
        stock(self, *arguments, **options)
        del self.stride_val
        if not below:
            del self.stride

    monkeypatch.setattr(Assigner, "select_candidates_in_gts", inside)
    monkeypatch.setattr(Assigner, "__init__", initialize)
    assert_same_loss(*pair("yolo26n"))


def test_deep_copies_are_accelerated_and_independent(calls):
    model = fastdet.accelerate(network("yolo26n"))
    fresh = copy.deepcopy(model)
    model.loss(make_batch())
    used = copy.deepcopy(model)
    fastdet.restore(model)
    assert [is_accelerated(each, calls) for each in (model, fresh, used)] == [False, True, True]
    assert fresh.criterion.one2one.hyp is fresh.args is not model.args


@pytest.mark.parametrize("name", ["yolo11n", "yolo26n"])
def test_a_pickle_names_only_what_the_hosts_does(name, calls):
    ours, theirs = pair(name)
    names = []
    for model in (ours, theirs):
        assert_same_loss(model, model)
        torch.save(model, file := io.BytesIO())
        file.seek(0)
        names.append(set(torch.serialization.get_unsafe_globals_in_checkpoint(file)))
    assert names[0] == names[1]
    assert ours.state_dict().keys() == theirs.state_dict().keys()
    loaded = pickle.loads(pickle.dumps(ours))
    assert [is_accelerated(each, calls) for each in (ours, theirs, loaded)] == [True, False, False]
    assert_same_loss(ours, loaded)


def test_restoring_leaves_no_trace_after_accelerating_twice():
    ours, theirs = pair()
    assert_same_loss(ours, theirs)
    fastdet.restore(fastdet.accelerate(ours))
    assert type(ours.criterion) is host.v8DetectionLoss
    assert vars(ours).keys() == vars(theirs).keys()
    assert vars(ours.criterion).keys() == vars(theirs.criterion).keys()


def test_a_discarded_model_is_freed_at_once():
    model = fastdet.accelerate(network())
    gc.disable()
    try:
        watcher = weakref.ref(copy.deepcopy(model))
        assert watcher() is None
    finally:
        gc.enable()


class OwnLoss(host.v8DetectionLoss):
    pass


class OwnAssigner(Assigner):
    pass


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda loss: setattr(loss, "assigner", OwnAssigner()), "OwnAssigner"),
        (lambda loss: setattr(loss, "bce", host.FocalLoss()), "FocalLoss"),
        (lambda loss: setattr(loss.bce, "pos_weight", torch.ones(CLASSES)), "BCEWithLogitsLoss with weights"),
        (lambda loss: setattr(loss.assigner, "iou_calculation", torch.add), "TaskAlignedAssigner.iou_calculation"),
        (lambda loss: setattr(loss.bbox_loss, "dfl_loss", None), "DFLoss"),
    ],
)
def test_a_changed_part_is_refused_before_and_after(change, named):
    ours, theirs = pair()
    for model in (ours, theirs):
        model.criterion = model.init_criterion()
        change(model.criterion)
    with pytest.raises(UnsupportedModelError, match=named):
        ours.loss(make_batch())
    with pytest.raises(UnsupportedModelError, match=named):
        fastdet.accelerate(theirs)
    assert type(theirs.criterion) is host.v8DetectionLoss
    assert "init_criterion" not in vars(theirs)


def test_an_own_criterion_is_refused():
    model = network()
    model.criterion = OwnLoss(model)
    with pytest.raises(UnsupportedModelError, match="OwnLoss"):
        fastdet.accelerate(model)

    class OwnModel(tasks.DetectionModel):
        def init_criterion(self):
            return OwnLoss(self)

    model.__class__, model.criterion = OwnModel, None
    with pytest.raises(UnsupportedModelError, match=r"OwnModel overrides DetectionModel\.init_criterion"):
        fastdet.accelerate(model)


def plain_iou(first, second, stock=host.bbox_iou, **options):
    return stock(first, second, xywh=False)


def contests_among_pickers(self, picked, overlaps, *others, stock=Assigner.select_highest_overlaps):
    return stock(self, picked, overlaps * picked, *others)


def no_enlargement(self, points, boxes, is_truth, stock=Assigner.select_candidates_in_gts):
    return stock(self, points, boxes, 0 * is_truth)


@pytest.mark.parametrize(
    ("target", "replacement"),
    [
        ("loss.bbox_iou", plain_iou),
        ("tal.bbox_iou", plain_iou),
        pytest.param("tal.TaskAlignedAssigner.select_highest_overlaps", contests_among_pickers, marks=since_8_4),
        pytest.param("tal.TaskAlignedAssigner.select_candidates_in_gts", no_enlargement, marks=since_8_4),
    ],
)
def test_a_host_that_computes_something_else_is_refused(monkeypatch, target, replacement):
    model = network()
    monkeypatch.setattr(f"ultralytics.utils.{target}", replacement)
    with pytest.raises(UnsupportedModelError, match=r"ultralytics 8\.\S+ computes this model's loss"):
        fastdet.accelerate(model)
    assert "init_criterion" not in vars(model)
