import pytest
import torch
import yaml
from torch import nn
from torch.testing import assert_close

from fastdet import ops
from fastdet.errors import FastdetError
from fastdet.models import YOLOv1
from python_tests.models.small import BODY, random_images


def test_the_default_has_the_papers_shapes():
    with torch.device("meta"):
        model = YOLOv1(20)
        images = torch.empty(2, 3, 448, 448)
    assert sum(isinstance(layer, nn.Conv2d) for layer in model.modules()) == 24
    assert model.backbone(images)[0].shape == (2, 1024, 7, 7)
    linear = [tuple(layer.weight.shape) for layer in model.modules() if isinstance(layer, nn.Linear)]
    assert linear == [(4096, 7 * 7 * 1024), (7 * 7 * 30, 4096)]
    assert model(images).shape == (2, 7, 7, 30)


@pytest.mark.parametrize("head", ["fc", "conv"])
@pytest.mark.parametrize("grid_size", [1, 2, 4, 7])
def test_any_grid_fits_any_body(head, grid_size):
    model = YOLOv1(2, BODY, head=head, grid_size=grid_size, boxes_per_cell=3, hidden=8, input_size=32)
    assert model(random_images(model)).shape == (2, grid_size, grid_size, 17)


def test_the_tiny_body_overfits_a_few_images_from_scratch():
    model = YOLOv1(3, "tiny", input_size=96, grid_size=3)
    model.start_at_background()
    boxes = torch.tensor([[[0.1, 0.2, 0.4, 0.6]], [[0.5, 0.5, 0.9, 0.95]], [[0.2, 0.6, 0.7, 0.9]]])
    labels, images = torch.tensor([[0], [1], [2]]), random_images(model, 3)
    optimizer = torch.optim.Adam(model.parameters(), 2e-3, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 80)
    for _ in range(80):
        optimizer.zero_grad()
        model.loss(model(images), boxes, labels).backward()
        optimizer.step()
        schedule.step()
    found = model.detect(model.eval()(images).detach(), score_threshold=0.5, max_detections=2)
    assert found.counts.tolist() == [1, 1, 1]
    assert_close(found.labels[:, :1], labels)
    assert ops.box_iou(found.boxes[:, :1], boxes).min() > 0.8


def test_a_cells_boxes_start_at_different_sizes():
    model = YOLOv1(1, BODY, head="conv", input_size=32)
    model.start_at_background()
    boxes, _ = model.candidates(model(random_images(model)))
    assert ops.box_iou(boxes[:, 0::2, None], boxes[:, 1::2, None]).max() < 0.25


def test_truths_that_share_a_cell_are_counted():
    boxes = torch.tensor([[[0.4, 0.4, 0.6, 0.6], [0.42, 0.42, 0.62, 0.62], [0, 0, 0.1, 0.1], [0, 0, 0, 0]]])
    assert YOLOv1(2, "tiny").unrepresentable(boxes, torch.tensor([[0, 1, 1, -1]])) == 1


def write_body(folder, content):
    path = folder / "body.YML"
    path.write_bytes(b"\xef\xbb\xbf" + yaml.safe_dump(content).replace("\n", "\r\n").encode())
    return path


def test_a_users_body_is_read_from_yaml(tmp_path):
    model = YOLOv1(1, str(write_body(tmp_path, {"yolov1_architecture": BODY})), input_size=32, hidden=4)
    convolutions = [(own.kernel_size[0], own.out_channels) for own in model.modules() if isinstance(own, nn.Conv2d)]
    assert convolutions == [(3, 8), (1, 8), (3, 16), (1, 8), (3, 16), (3, 16)]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (None, "needs a list"),
        (["M"], "no convolution"),
        ([[3, 8, 1], "M", [3, 8, 0, 1], [3, 8.5, 1, 1], "A"], r"(?s)entry 1: \[3, 8, 1\].*entry 3.*entry 4.*entry 5"),
        ([[3, 8, 1, 1], *["M"] * 9], "nothing of a 448 x 448 image at layer 10"),
        ([[[1, 8, 1, 0], [1, 8, 1, 0], 10**12]], "more than 1,000 layers"),
        ([[1, 10**5, 448, 0], [1, 10**5, 1, 0]], "weights"),
        ([[1, 1, 1, 10**6]], "activations"),
    ],
)
def test_a_bad_body_names_its_file_and_cause(tmp_path, body, message):
    with pytest.raises(FastdetError, match=message) as error:
        YOLOv1(1, write_body(tmp_path, {"yolov1_architecture": body}))
    assert "body.YML" in str(error.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"head": "fc", "hidden": 10**9}, "head would have"),
        ({"head": "dense"}, "'fc' or 'conv'"),
        ({"input_size": 10**6}, "input_size"),
        ({"pretrained": True}, "no pretrained weights"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(FastdetError, match=message):
        YOLOv1(1, "tiny", **options)


def test_a_1_by_1_map_gives_no_gradient_to_the_weights_that_see_only_padding():
    model = YOLOv1(1, "tiny", input_size=32, grid_size=1).to(memory_format=torch.channels_last)
    weight = model.head[0].weight
    for _ in range(10):
        _freed = [torch.full_like(weight, torch.nan) for _ in range(8)]
        del _freed
        with torch.autocast("cpu", torch.bfloat16):
            outputs = model(random_images(model, 8))
        (gradient,) = torch.autograd.grad(outputs.float().square().sum(), weight)
        assert gradient.count_nonzero() == gradient[..., 1, 1].count_nonzero() > 0
