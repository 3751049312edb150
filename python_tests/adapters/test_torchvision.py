"""An accelerated torchvision detector against the plain one."""

import copy
import io
import pickle
from functools import partial
from operator import attrgetter

import pytest
import torch
import torchvision
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision.models import detection
from torchvision.models.detection._utils import BoxCoder, Matcher, SSDMatcher
from torchvision.models.detection.anchor_utils import AnchorGenerator

import fastdet
from fastdet.adapters import UnsupportedModelError
from fastdet.adapters.torchvision.matching import match
from python_tests.adapters.torchvision_models import BUILDERS, CLASSES, batch, build

FAMILIES = ["ssd", "retinanet", "fcos", "faster_rcnn"]


def pair(name, dtype=torch.float64):
    plain = build(name, dtype)
    return fastdet.accelerate(copy.deepcopy(plain)), plain


def training_step(model, images, targets):
    torch.manual_seed(1)
    model.train().zero_grad()
    losses = model(images, targets)
    sum(weight * loss for weight, loss in enumerate(losses.values(), 1)).backward()
    return losses, [parameter.grad for parameter in model.parameters()], torch.get_rng_state()


def assert_same(fast, plain, images, targets):
    # FCOS's anchors, and the RPN's labels, are float32 in any model.
    close = partial(assert_close, rtol=1e-6, atol=1e-7)
    close(training_step(fast, images, targets), training_step(plain, images, targets))
    with torch.no_grad():
        expected = plain.eval()(images)
        close(fast.eval()(images), expected)
    return sum(len(found["boxes"]) for found in expected)


def change(model, changes):
    for path, value in changes.items():
        owner, _, name = path.rpartition(".")
        target = attrgetter(owner)(model) if owner else model
        assert hasattr(target, name)
        setattr(target, name, value)


def classes_of(model):
    return [type(module) for module in model.modules()]


class Calls(TorchDispatchMode):
    """Notes the operators that run, and the shapes that they return."""

    def __init__(self):
        super().__init__()
        self.names, self.shapes = set(), set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.names.add(function.name())
        if isinstance(result, torch.Tensor):
            self.shapes.add(tuple(result.shape))
        return result


def our_operators(model, *inputs):
    with Calls() as calls:
        model(*inputs)
    return {name.removeprefix("fastdet::") for name in calls.names if name.startswith("fastdet::")}


@pytest.mark.parametrize("name", BUILDERS)
def test_losses_gradients_random_numbers_and_detections_are_torchvisions(name):
    fast, plain = pair(name)
    for counts in [(5, 0, 2), (0,), (150, 1)]:  # in the crowd SSD runs out of negatives, and truths share priors
        assert assert_same(fast, plain, *batch(counts)) > 0


DETECTING = {"nms_thresh": 0.2, "topk_candidates": 7, "detections_per_img": 9}
CODER = BoxCoder((3.0, 2.0, 0.5, 7.0), bbox_xform_clip=0.001)
CHANGES = [
    ("ssd", DETECTING | {"score_thresh": 0.6, "box_coder": CODER, "neg_to_pos_ratio": 1.37}),
    ("ssd", {"proposal_matcher": SSDMatcher(0.2), "neg_to_pos_ratio": 0, "detections_per_img": 10**12}),
    ("ssd", {"proposal_matcher": Matcher(0.6, 0.3, True), "neg_to_pos_ratio": 1000, "score_thresh": 1.0}),
    ("ssd", {"proposal_matcher.high_threshold": 0.3}),
    ("retinanet", DETECTING | {"score_thresh": 0, "box_coder": CODER, "head.regression_head.box_coder": CODER}),
    ("retinanet", {"proposal_matcher": Matcher(0.35, 0.1), "score_thresh": 0.02, "topk_candidates": 10**12}),
    ("retinanet", {"proposal_matcher": SSDMatcher(0.6), "head.regression_head._loss_type": "ciou", "score_thresh": 1}),
    ("retinanet", {"head.regression_head._loss_type": "smooth_l1", "topk_candidates": 0}),
    ("fcos", DETECTING | {"score_thresh": 0.0, "center_sampling_radius": 4.0}),
    ("fcos", {"box_coder.normalize_by_size": False, "head.box_coder.normalize_by_size": False, "score_thresh": 0.3}),
    ("faster_rcnn", {"rpn.proposal_matcher": Matcher(0.5, 0.1), "rpn.box_coder": CODER, "rpn.nms_thresh": 0.3}),
    ("faster_rcnn", {"rpn.min_size": 12, "rpn.score_thresh": 0.5, "rpn.fg_bg_sampler.positive_fraction": 0.1}),
    ("faster_rcnn", {"rpn._pre_nms_top_n": {"training": 9, "testing": 5}, "roi_heads.detections_per_img": 999}),
    ("faster_rcnn", {"roi_heads.proposal_matcher": Matcher(0.6, 0.2, True), "roi_heads.box_coder": CODER}),
    ("faster_rcnn", {"roi_heads.score_thresh": 0.22, "roi_heads.nms_thresh": 0.1, "roi_heads.detections_per_img": 99}),
    ("faster_rcnn", {"roi_heads.score_thresh": 1.0}),
]


@pytest.mark.parametrize(("name", "changes"), CHANGES)
def test_settings_changed_later_count(name, changes):
    models = pair(name)
    for model in models:
        change(model, changes)
    assert_same(*models, *batch())


@pytest.mark.parametrize(("name", "label"), [("ssd", 0), ("retinanet", -1), ("fcos", -2), ("faster_rcnn", 0)])
def test_odd_labels_mean_what_they_do_in_torchvision(name, label):
    images, targets = batch()
    targets[0]["labels"][:2] = label
    assert_same(*pair(name), images, targets)


@pytest.mark.parametrize("name", ["ssd", "retinanet", "fcos"])
def test_bad_targets_still_raise(name):
    model, (images, targets) = fastdet.accelerate(build(name)), batch()
    with pytest.raises(AssertionError, match="targets should not be none"):
        model(images)
    with pytest.raises(AssertionError, match=r"shape \[N, 4\]"):
        model(images[:1], [targets[0] | {"boxes": torch.ones(4)}])
    with pytest.raises(AssertionError, match="positive height and width"):
        model(images[:1], [targets[0] | {"boxes": torch.ones(5, 4)}])
    with pytest.raises(ValueError, match="5 boxes, but only 2 labels"):
        model(images, [targets[0] | {"labels": targets[0]["labels"][:2]}, *targets[1:]])
    with pytest.raises((IndexError, ValueError), match=str(CLASSES)):
        model(images[:1], [targets[0] | {"labels": torch.full((5,), CLASSES)}])


def test_rcnn_without_proposals_finds_nothing():
    models = pair("faster_rcnn")
    for model in models:
        model.eval().rpn.score_thresh = 2.0
    assert_close(*(model(batch()[0]) for model in models))


@pytest.mark.parametrize("count", [300, 3000])
def test_tied_proposals_keep_torchvisions_order(count):
    corners = torch.rand(1, count, 2, generator=torch.manual_seed(0), dtype=torch.float64) * 500
    inputs = torch.cat([corners, corners + 20], 2), torch.randint(9, (count, 1)).double(), [(520, 520)], [count - 9, 9]
    models = pair("faster_rcnn")
    for model in models:
        model.rpn._pre_nms_top_n["training"] = count
    assert_close(*(model.rpn.filter_proposals(*inputs) for model in models))


CORNERS = st.tuples(st.integers(0, 9), st.integers(0, 9), st.integers(1, 6), st.integers(1, 6))


@settings(max_examples=60)
@given(
    st.lists(CORNERS, min_size=1, max_size=30),
    st.lists(st.lists(CORNERS, max_size=6), min_size=1, max_size=3),
    st.sampled_from([SSDMatcher(0.5), SSDMatcher(0.0), Matcher(0.5, 0.25), Matcher(0.7, 0.3, True)]),
)
def test_matches_are_torchvisions_even_in_ties(anchors, images, matcher):
    def corners(boxes):
        return torchvision.ops.box_convert(torch.tensor(boxes).reshape(-1, 4).float(), "xywh", "xyxy")

    # One anchor overlaps every truth, since torchvision lets a truth without any rescue them all.
    anchors = corners(anchors + [(0, 0, 15, 15)] * matcher.allow_low_quality_matches)
    truths = [corners(boxes) for boxes in images]
    for boxes, matches in zip(truths, match(matcher, anchors, truths), strict=True):
        expected = matcher(torchvision.ops.box_iou(boxes, anchors)).tolist() if len(boxes) else [-1] * len(anchors)
        assert matches.tolist() == expected


@pytest.mark.parametrize("name", FAMILIES)
def test_detections_keep_their_gradients(name):
    gradients = []
    for model in pair(name):
        found = model.eval()(batch()[0])[0]
        (found["scores"].sum() + found["boxes"].sum()).backward()
        gradients.append([parameter.grad for parameter in model.parameters()])
    assert_close(*gradients)


@pytest.mark.parametrize("name", FAMILIES)
def test_float32_and_autocast(name):
    fast, plain = pair(name, torch.float32)
    images, targets = batch(dtype=torch.float32)
    assert_close(training_step(fast, images, targets), training_step(plain, images, targets), rtol=1e-4, atol=1e-5)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(*(training_step(model, images, targets)[0] for model in (fast, plain)), rtol=0.02, atol=0)
        ours, theirs = (model.eval()(images)[0] for model in (fast, plain))
    assert {key: values.dtype for key, values in ours.items()} == {key: values.dtype for key, values in theirs.items()}
    assert_close(ours["scores"][0], theirs["scores"][0])  # the order of the rest depends on ties


@pytest.mark.parametrize(
    ("name", "training", "detecting"),
    [
        ("ssd", {"match_anchors"}, {"multiclass_nms"}),
        ("retinanet", {"match_anchors", "focal_loss"}, {"multiclass_nms", "nms"}),
        ("fcos", {"focal_loss"}, {"multiclass_nms", "nms"}),
        ("faster_rcnn", {"match_anchors", "nms"}, {"nms"}),
    ],
)
def test_the_model_and_its_copies_use_our_operators_until_restored(name, training, detecting):
    (fast, plain), (images, targets) = pair(name), batch()
    assert fastdet.accelerate(fast) is fast
    assert (list(fast.state_dict()), repr(fast)) == (list(plain.state_dict()), repr(plain))
    copies = [copy.deepcopy(fast), pickle.loads(pickle.dumps(fast)), torch.optim.swa_utils.AveragedModel(fast)]
    assert classes_of(fastdet.restore(fast)) == classes_of(plain)
    assert b"fastdet" not in pickle.dumps(fast)
    for model in copies:
        assert our_operators(model.train(), images, targets) == training
        assert our_operators(model.eval(), images) == detecting
    for model in (fast, plain):
        assert our_operators(model, images, targets) == set()


@pytest.mark.parametrize("name", ["ssd", "retinanet", "faster_rcnn"])
def test_no_tensor_has_a_row_for_each_truth_and_a_column_for_each_anchor(name):
    def matrices(model):
        images, targets = batch((77,))
        del targets[0]["masks"]
        with Calls() as calls:
            model(images, targets)
        return {shape for shape in calls.shapes if 77 in shape and torch.Size(shape).numel() > 77 * 100}

    fast, plain = pair(name)
    assert matrices(plain)
    assert not matrices(fast)


def test_accelerating_draws_no_random_number_and_works_in_inference_mode():
    model = build("faster_rcnn")
    state = torch.get_rng_state()
    with torch.inference_mode():
        fastdet.accelerate(model)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", FAMILIES)
def test_a_scripted_model_is_torchvisions_own(name):
    fast, plain = pair(name, torch.float32)
    images, saved = batch(dtype=torch.float32)[0], io.BytesIO()
    scripted = torch.jit.script(fast.eval())
    torch.jit.save(scripted, saved)
    saved.seek(0)
    assert "fastdet::" not in str(scripted.inlined_graph)
    with torch.no_grad(), torch.jit.optimized_execution(False):
        assert_close(torch.jit.load(saved)(images)[1], plain.eval()(images))
    assert our_operators(fast, images)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["ssd", "faster_rcnn"])
def test_onnx_export_gives_torchvisions_graph(name):
    onnx = pytest.importorskip("onnx")
    graphs = []
    for model in pair(name, torch.float32):
        saved = io.BytesIO()
        torch.onnx.export(model.eval(), (batch((1,), torch.float32)[0],), saved, dynamo=False)
        graphs.append([node.op_type for node in onnx.load_from_string(saved.getvalue()).graph.node])
    assert graphs[0] == graphs[1]


@pytest.mark.parametrize("name", FAMILIES)
def test_detection_compiles_to_one_graph_with_our_operators(name):
    fast, plain = pair(name)
    images, graphs = batch((1,))[0], []
    compiled = torch.compile(fast.eval(), backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    with torch.no_grad():
        assert_close(compiled(images), plain.eval()(images))
    assert "torch.ops.fastdet" in graphs[0].code


def test_compiled_training_gives_the_same_losses_and_gradients():
    fast, plain = pair("ssd")
    data = batch((3,))
    assert_close(training_step(torch.compile(fast, backend="eager"), *data), training_step(plain, *data))


class OwnMatcher(Matcher):
    def __call__(self, quality):
        return quality.argmax(0)


class OwnAnchors(AnchorGenerator):
    def forward(self, images, features):
        return [anchors + index for index, anchors in enumerate(super().forward(images, features))]


@pytest.mark.parametrize(
    ("name", "path", "value", "message"),
    [
        ("ssd", "proposal_matcher", OwnMatcher(0.5, 0.5), "OwnMatcher overrides Matcher.__call__"),
        ("retinanet", "anchor_generator", OwnAnchors(((8, 9), (16, 17)), ((0.5, 1, 2),) * 2), "OwnAnchors overrides"),
        ("retinanet", "head.classification_head.compute_loss", print, "RetinaNetClassificationHead.compute_loss"),
        ("fcos", "head.box_coder", CODER, "this model has a BoxCoder"),
        ("faster_rcnn", "rpn.box_similarity", torchvision.ops.generalized_box_iou, "rpn.box_similarity is"),
        ("faster_rcnn", "roi_heads.proposal_matcher", OwnMatcher(0.5, 0.5), "OwnMatcher"),
    ],
)
def test_a_part_of_the_users_own_is_refused_at_once_or_when_it_is_set_later(name, path, value, message):
    fast, plain = pair(name)
    for model in (fast, plain):
        change(model, {path: value})
    before = classes_of(plain)
    with pytest.raises(UnsupportedModelError, match=message):
        fastdet.accelerate(plain)
    assert classes_of(plain) == before
    with pytest.raises(UnsupportedModelError, match=message):
        fast(*batch())


@pytest.mark.parametrize(("name", "path"), [("ssd", ""), ("fcos", "head"), ("mask_rcnn", "roi_heads")])
def test_subclasses_are_refused(name, path):
    model = build(name)
    part = model.get_submodule(path)
    part.__class__ = type("Custom", (type(part),), {})
    before = classes_of(model)
    with pytest.raises(UnsupportedModelError, match="Custom"):
        fastdet.accelerate(model)
    assert classes_of(model) == before


def test_a_classifier_and_a_loss_set_on_the_model_are_refused():
    with pytest.raises(UnsupportedModelError, match="SqueezeNet is not one of"):
        fastdet.accelerate(torchvision.models.squeezenet1_1())
    model = build("ssd")
    model.compute_loss = print
    with pytest.raises(UnsupportedModelError, match=r"overrides SSD\.compute_loss"):
        fastdet.accelerate(model)


@pytest.mark.parametrize(
    ("owner", "function"),
    [
        (detection.retinanet, "sigmoid_focal_loss"),
        (detection.RetinaNet, "compute_loss"),
        (torchvision.ops.boxes, "box_iou"),
    ],
)
def test_patches_of_torchvision_are_refused(monkeypatch, owner, function):
    fast, plain = pair("retinanet")
    monkeypatch.setattr(owner, function, lambda *arguments: None)
    for call in (partial(fastdet.accelerate, plain), partial(fast, *batch())):
        with pytest.raises(UnsupportedModelError, match=f"{function} is patched"):
            call()


def test_a_version_that_computes_something_else_is_refused(monkeypatch):
    model = build("retinanet")
    monkeypatch.setattr(torchvision.ops.sigmoid_focal_loss, "__defaults__", (0.25, 1.5, "none"))
    with pytest.raises(UnsupportedModelError, match=r"torchvision .* computes this model's loss in a way"):
        fastdet.accelerate(model)
    assert type(model) is detection.RetinaNet


def test_a_version_with_a_new_setting_is_refused(monkeypatch):
    model, future = build("ssd"), {"__name__": "torchvision.future", "released": detection.ssd.SSD.compute_loss}
    exec(
        "def compute_loss(self, *inputs): return {k: v * self.gain for k, v in released(self, *inputs).items()}", future
    )
    released_init = detection.ssd.SSD.__init__

    def init(self, *args, **kwargs):
        released_init(self, *args, **kwargs)
        self.gain = 1.0

    monkeypatch.setattr(detection.ssd.SSD, "__init__", init)
    monkeypatch.setattr(detection.ssd.SSD, "compute_loss", future["compute_loss"])
    with pytest.raises(UnsupportedModelError, match="has the setting gain"):
        fastdet.accelerate(model)
