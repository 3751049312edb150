import pytest
import torch
from torch.testing import assert_close

import fastdet
from fastdet import ops
from fastdet.errors import FastdetError
from fastdet.models import PriorLayout
from python_tests.models.small import BUILDERS, random_images

BOXES = torch.tensor([[[0.1, 0.1, 0.5, 0.6], [0.6, 0.5, 0.9, 0.9]], [[0.3, 0.3, 0.7, 0.7], [0.0, 0.0, 0.0, 0.0]]])
LABELS = torch.tensor([[0, 2], [1, -1]])


def class_values(model, outputs):
    return outputs.logits[..., 1:] if isinstance(model, fastdet.SSD300) else outputs[..., : model.num_classes]


def test_bytes_floats_and_layouts_give_the_same_outputs(model):
    images = random_images(model)
    expected = model(images)
    assert_close(model(images.double()), expected)
    assert_close(model(images.contiguous(memory_format=torch.channels_last)), expected, atol=1e-4, rtol=1e-4)


def test_images_of_another_size_are_refused(model):
    with pytest.raises(ValueError, match=rf"{model.input_size}\], got \[1, 3, 17, 17\]"):
        model(torch.zeros(1, 3, 17, 17))


def test_candidates_are_what_detect_chooses_from(model):
    with torch.no_grad():
        outputs = model(random_images(model))
        if isinstance(model, fastdet.YOLOv1):
            outputs = outputs.abs()  # an untrained grid's confidences may all be negative
        options = {"score_threshold": 0.0, "max_detections": 5}
        found = model.detect(outputs, **options)
        assert found.counts.min() > 0
        assert_close(ops.multiclass_nms(*model.candidates(outputs), **options), found)


def test_the_loss_reaches_every_trainable_weight(model):
    model.train()
    outputs = model(random_images(model))
    localization, *others = model.loss_terms(outputs, BOXES, LABELS)
    loss = model.loss(outputs, BOXES, LABELS, localization_weight=2.0)
    assert_close(loss, 2 * localization + sum(others))
    loss.backward()
    assert [name for name, own in model.named_parameters() if own.requires_grad and own.grad is None] == []


def test_loss_count_merges_the_losses_of_batches(model):
    images = random_images(model)
    parts = [(images[i : i + 1], BOXES[i : i + 1], LABELS[i : i + 1]) for i in range(2)]
    total = sum(model.loss(model(own), *truths) * model.loss_count(*truths) for own, *truths in parts)
    assert_close(total / model.loss_count(BOXES, LABELS), model.loss(model(images), BOXES, LABELS))


def test_known_classes_keep_their_outputs_by_name(model):
    images = random_images(model)
    other = model.with_classes(["bird", "NÉE", "fish", "cat"]).eval()
    before, after = model(images), other(images)
    assert other.classes == ["bird", "NÉE", "fish", "cat"]
    assert_close(class_values(other, after)[..., [3, 1]], class_values(model, before)[..., [0, 2]])
    assert_close(other.candidates(after)[0], model.candidates(before)[0])


def test_a_model_that_starts_at_background_finds_nothing(model):
    model.start_at_background()
    with torch.no_grad():
        assert model.detect(model.train()(random_images(model)), score_threshold=0.1).counts.tolist() == [0, 0]


def test_frozen_layers_keep_their_weights_and_statistics(model):
    model.freeze(4)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    model.loss(model.train()(random_images(model)), BOXES, LABELS).backward()
    means = [name for name in before if name.startswith("backbone") and name.endswith("running_mean")]
    assert torch.equal(model.state_dict()[means[0]], before[means[0]])
    assert not torch.equal(model.state_dict()[means[-1]], before[means[-1]])
    first, *_, last = model.backbone.parameters()
    assert first.grad is None
    assert last.grad is not None


@pytest.mark.parametrize(("count", "names", "message"), [(0, None, "at least 1"), (2, ["cat"], "1 class names for 2")])
def test_classes_are_checked(count, names, message):
    with pytest.raises(FastdetError, match=message):
        fastdet.YOLOv1(count, "tiny", classes=names)


@pytest.mark.parametrize(
    ("names", "message"),
    [(["background", "a", "b"], "3 class names for 2"), ("ab", "not a str"), ({0: "a", 1: "b"}, "not a dict")],
)
def test_assigned_names_are_checked(names, message):
    model = BUILDERS["yolo-fc"](["cat", "dog"])
    with pytest.raises(FastdetError, match=message):
        model.classes = names
    assert model.classes == ["cat", "dog"]


def test_numbers_as_names_match_their_text():
    model = BUILDERS["yolo-fc"]([7, 8]).eval()
    images = random_images(model)
    assert_close(model.with_classes(["8"]).eval()(images)[..., 0], model(images)[..., 1])


def test_the_loss_modules_pass_their_options_on():
    priors = PriorLayout().generate()
    arguments = (torch.randn(2, 8732, 4), torch.randn(2, 8732, 4), priors, BOXES, LABELS)
    options = {"iou_threshold": 0.3, "ratio": 1, "variances": (0.2, 0.4)}
    assert_close(fastdet.MultiBoxLoss(**options)(*arguments), ops.multibox_loss(*arguments, **options))
    grids = torch.rand(2, 7, 7, 13), ops.yolo_targets(BOXES, LABELS, 3)
    assert_close(fastdet.YoloLoss(3, 2.0, 0.1)(*grids), ops.yolo_loss(*grids, 3, coord_weight=2.0, noobj_weight=0.1))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_a_cast_leaves_priors_and_normalisation_exact(model, dtype):
    exact = {name: buffer.clone() for name, buffer in model.named_buffers(recurse=False)}
    outputs = model.to(dtype)(random_images(model, 1))
    assert outputs[0].dtype == dtype
    assert model.detect(outputs).boxes.isfinite().all()
    assert_close(dict(model.float().named_buffers(recurse=False)), exact, rtol=0, atol=0)
    assert model(random_images(model, 1))[0].dtype == torch.float32
