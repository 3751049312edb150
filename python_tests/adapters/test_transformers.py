"""An accelerated transformers detector against its plain twin."""

import copy
import pickle
import sys
from collections import Counter
from functools import cache

import huggingface_hub.constants
import pytest
import torch
import transformers
from transformers.loss import loss_for_object_detection, loss_rt_detr

import fastdet
from fastdet import ops
from fastdet.adapters import UnsupportedModelError
from fastdet.backends.selection import forced_backend

CLASSES, QUERIES, LAYERS = 4, 12, 3
STAGES = {"hidden_sizes": [8] * 4, "depths": [1] * 4, "embedding_size": 8}
LEVELS = {"out_features": ["stage2", "stage3", "stage4"]}
SMALL = {"d_model": 32, "encoder_layers": 1, "decoder_layers": LAYERS, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
DETRS = ["Detr", "ConditionalDetr", "DeformableDetr"]
RT_DETRS = ["RTDetr", "RTDetrV2", "DFine"]
CHANGES = [
    *((name, {"class_cost": 7, "bbox_cost": 1, "giou_cost": 4, "giou_loss_coefficient": 9}) for name in DETRS),
    *((name, {"matcher_class_cost": 9.0, "matcher_bbox_cost": 1.0, "matcher_giou_cost": 0.5}) for name in RT_DETRS),
    ("Detr", {"auxiliary_loss": False}),
    ("RTDetr", {"matcher_alpha": 0.9, "matcher_gamma": 0.5}),
    ("RTDetr", {"use_focal_loss": False}),
]


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


@cache
def _build(name):
    if name in DETRS:
        backbone = transformers.ResNetConfig(**STAGES, **LEVELS)
        own = {"use_timm_backbone": False, "use_pretrained_backbone": False, "backbone": None, "auxiliary_loss": True}
    else:
        backbone = transformers.RTDetrResNetConfig(**STAGES, **LEVELS)
        own = {"encoder_in_channels": [8] * 3, "encoder_hidden_dim": 32, "decoder_in_channels": [32] * 3}
    config = getattr(transformers, f"{name}Config")(
        backbone_config=backbone, num_labels=CLASSES, num_queries=QUERIES, **SMALL, **own
    )
    torch.manual_seed(0)
    model = getattr(transformers, f"{name}ForObjectDetection")(config)
    # Fresh queries are all alike, and would tie.
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
    return model.train()


def detector(name="RTDetr"):
    return copy.deepcopy(_build(name))


def batch(counts=(5, 0, 8)):
    torch.manual_seed(1)
    labels = [{"class_labels": torch.randint(CLASSES, (n,)), "boxes": 0.1 + 0.6 * torch.rand(n, 4)} for n in counts]
    return {"pixel_values": torch.randn(len(counts), 3, 64, 64), "labels": labels}


def step(model, counts=(5, 0, 8)):
    """The losses, the outputs and the gradients. `batch` also seeds the dropout and the denoising."""
    model.zero_grad()
    outputs = model(**batch(counts))
    outputs.loss.backward()
    gradients = torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None])
    return outputs.loss, outputs.loss_dict, outputs.logits, outputs.pred_boxes, gradients / gradients.norm()


def assert_same(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-5)


@pytest.fixture
def calls(monkeypatch):
    """The shape of the logits in each call of `match_queries`."""
    shapes, original = [], ops.match_queries

    def counted(logits, *arguments, **options):
        shapes.append(logits.shape)
        return original(logits, *arguments, **options)

    monkeypatch.setattr(ops, "match_queries", counted)
    return shapes


def assert_matched_together(calls, layers):
    """One call for each number of queries, since older releases leave the denoising queries in the last layer."""
    assert sum(shape[0] for shape in calls) == layers
    assert len({shape[2] for shape in calls}) == len(calls)


@pytest.mark.parametrize("name", DETRS + RT_DETRS)
def test_losses_and_gradients_are_the_hosts(name, calls):
    plain, model = detector(name), detector(name)
    assert fastdet.accelerate(model) is model
    assert model.state_dict().keys() == plain.state_dict().keys()
    calls.clear()
    wanted = step(plain)
    assert calls == []
    assert_same(step(model), wanted)
    assert_matched_together(calls, LAYERS + (name in RT_DETRS))


@pytest.mark.parametrize("name", ["Detr", "DFine"])
def test_the_kernels_do_the_work(name):
    model = fastdet.accelerate(detector(name))
    called = Counter()
    sys.setprofile(lambda frame, event, _: called.update([(frame.f_globals["__name__"], frame.f_code.co_name)]))
    try:
        model(**batch())
    finally:
        sys.setprofile(None)
    users = {module.partition(".")[0] for module, function in called if function.endswith("box_iou")}
    assert users == {"fastdet"}


@pytest.mark.parametrize(("name", "settings"), CHANGES)
def test_settings_are_read_in_each_step(name, settings):
    plain, early, late = detector(name), detector(name), fastdet.accelerate(detector(name))
    before = step(plain)[0]
    for model in (plain, early, late):
        model.config.update(settings)
    wanted = step(plain)
    assert not torch.isclose(wanted[0], before, rtol=1e-4)
    assert_same(step(fastdet.accelerate(early)), wanted)
    assert_same(step(late), wanted)


@pytest.mark.parametrize("counts", [(0, 0), (QUERIES + 9, 1)])
@pytest.mark.parametrize("name", ["Detr", "RTDetr"])
def test_no_truths_and_more_truths_than_queries(name, counts):
    assert_same(step(fastdet.accelerate(detector(name)), counts), step(detector(name), counts))


@pytest.mark.parametrize("kept", ["class_cost", "bbox_cost", "giou_cost"])
def test_one_cost_alone_is_accepted(kept):
    model = detector("Detr")
    model.config.update({"class_cost": 0, "bbox_cost": 0, "giou_cost": 0, kept: 1})
    assert fastdet.accelerate(model)(**batch()).loss.isfinite()


def test_a_backend_forced_for_the_gpu_need_not_run_the_trial(calls):
    model = detector()
    token = forced_backend.set("cuda")  # as FASTDET_BACKEND does
    try:
        fastdet.accelerate(model)
    finally:
        forced_backend.reset(token)
    assert len(calls) == 1


def test_evaluation():
    plain, model = detector().eval(), fastdet.accelerate(detector().eval())
    with torch.inference_mode():
        assert_same(model(**batch()).loss_dict, plain(**batch()).loss_dict)
        assert torch.equal(model(batch()["pixel_values"]).logits, plain(batch()["pixel_values"]).logits)


def test_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        got, wanted = (model(**batch()).loss for model in (fastdet.accelerate(detector()), detector()))
    got.backward()
    torch.testing.assert_close(got, wanted, rtol=0.01, atol=0)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_accelerated_and_has_its_own_settings(duplicate, calls):
    model = fastdet.accelerate(detector())
    twin = duplicate(model)
    model.config.matcher_class_cost = 50.0
    fastdet.restore(model)
    calls.clear()
    assert_same(step(twin), step(detector()))
    assert_matched_together(calls, LAYERS + 1)


def test_restore_undoes_any_number_of_calls(capsys, calls):
    model = detector()
    attributes, state = dict(vars(model)), torch.get_rng_state()
    fastdet.accelerate(fastdet.accelerate(model))
    assert capsys.readouterr().err.endswith("fastdet accelerates RTDetrForObjectDetection: matcher, IoUs of the loss\n")
    assert torch.equal(torch.get_rng_state(), state)
    assert fastdet.restore(fastdet.restore(model)) is model
    assert vars(model) == attributes


def test_restore_keeps_a_loss_that_the_user_chose():
    model = detector("ConditionalDetr")
    model.loss_function = loss_for_object_detection.ForObjectDetectionLoss
    assert fastdet.restore(fastdet.accelerate(model)).loss_function is loss_for_object_detection.ForObjectDetectionLoss
    fastdet.accelerate(model).loss_function = print
    assert fastdet.restore(model).loss_function is print


def test_compiled(calls):
    model = detector("Detr")
    model.model.forward = torch.compiler.disable(model.model.forward)  # tracing the body takes long
    model = fastdet.accelerate(torch.compile(model, backend="eager"))
    calls.clear()
    assert_same(step(model), step(detector("Detr")))
    assert len(calls) == 1


def test_distributed(tmp_path, calls):
    torch.distributed.init_process_group("gloo", init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        model = fastdet.accelerate(torch.nn.parallel.DistributedDataParallel(detector(), find_unused_parameters=True))
        calls.clear()
        assert_same(step(model)[:4], step(detector())[:4])
    finally:
        torch.distributed.destroy_process_group()
    assert_matched_together(calls, LAYERS + 1)


def test_saved_files_are_those_of_the_plain_model(tmp_path):
    detector().save_pretrained(tmp_path / "plain")
    fastdet.accelerate(detector()).save_pretrained(tmp_path / "ours")
    plain, ours = ({file.name: file.read_bytes() for file in (tmp_path / own).iterdir()} for own in ("plain", "ours"))
    assert "model.safetensors" in ours
    assert ours == plain


@pytest.mark.parametrize(
    ("key", "value"), [("class_labels", -1), ("class_labels", CLASSES + 1), ("boxes", -0.1), ("boxes", torch.nan)]
)
def test_truths_that_the_host_refuses_are_refused(key, value):
    inputs = batch()
    inputs["labels"][0][key][1] = value
    with pytest.raises((ValueError, IndexError)):
        detector("Detr")(**inputs)
    with pytest.raises(ValueError, match="labels"):
        fastdet.accelerate(detector("Detr"))(**inputs)


def test_diverged_boxes_show_in_the_loss():
    model = fastdet.accelerate(detector("Detr"))
    model.bbox_predictor.layers[-1].bias.data.fill_(torch.nan)
    assert model(**batch()).loss.isnan()


def assert_refused(model, message):
    attributes = dict(vars(model))
    with pytest.raises(UnsupportedModelError, match=message):
        fastdet.accelerate(model)
    assert vars(model) == attributes


def test_other_models_and_losses_are_refused():
    class OwnDetrForObjectDetection(transformers.DetrForObjectDetection):
        def forward(self, **inputs):
            return super().forward(**inputs).loss * 2

    model = detector("Detr")
    assert_refused(model.model, "cannot accelerate DetrModel")
    assert_refused(OwnDetrForObjectDetection(model.config), r"overrides DetrForObjectDetection\.forward")
    model.config.bbox_cost = -1
    assert_refused(model, "costs: l1_weight")
    model.loss_function = print
    assert_refused(model, "does not know print")


def test_a_patched_matcher_is_refused_then_or_later(monkeypatch):
    accelerated = fastdet.accelerate(detector())
    monkeypatch.setattr(loss_rt_detr.RTDetrHungarianMatcher, "forward", lambda *_: [])
    assert_refused(detector(), "RTDetrHungarianMatcher, which is not transformers' own")
    with pytest.raises(UnsupportedModelError, match="RTDetrHungarianMatcher"):
        step(accelerated)


def test_a_patched_loss_term_is_followed(monkeypatch):
    model = fastdet.accelerate(detector())
    monkeypatch.setattr(loss_rt_detr.RTDetrLoss, "loss_boxes", lambda *_: {"loss_bbox": torch.ones(())})
    assert_same(step(model), step(detector()))


def test_a_release_whose_matcher_takes_other_arguments_is_refused(monkeypatch):
    monkeypatch.setattr(loss_rt_detr.RTDetrHungarianMatcher, "__init__", lambda self, config, groups: None)
    assert_refused(detector(), f"how transformers {transformers.__version__} calls this model's matcher: .*groups")


def test_a_release_that_lacks_a_module_is_refused(monkeypatch):
    model = detector()
    monkeypatch.delitem(sys.modules, "fastdet.adapters.transformers", raising=False)
    monkeypatch.delattr("transformers.loss.loss_d_fine")
    monkeypatch.setitem(sys.modules, "transformers.loss.loss_d_fine", None)
    assert_refused(model, f"transformers {transformers.__version__} .*loss_d_fine")


def test_a_host_with_slightly_other_costs_is_refused(monkeypatch):
    giou = loss_rt_detr.generalized_box_iou
    monkeypatch.setattr(loss_rt_detr, "generalized_box_iou", lambda *boxes: 1.05 * giou(*boxes))
    assert_refused(detector(), f"transformers {transformers.__version__} computes this model's matching")
