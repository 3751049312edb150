import runpy
from pathlib import Path

import pytest
import torch

from fastdet import ops


def example(name):
    return runpy.run_path(str(Path(__file__).parent.parent / "examples" / f"{name}.py"))


def test_own_training_loop_learns():
    assert example("own_training_loop")["main"]() > 0.9


def test_nms_for_any_detector_keeps_one_box_per_object(capsys):
    script = example("nms_for_any_detector")
    first, second = script["postprocess"](script["pretend_outputs"]())
    boxes = first["boxes"][first["labels"].argsort()]
    assert (sorted(first["labels"].tolist()), len(second["boxes"])) == ([2, 16], 0)
    assert (ops.box_iou(boxes, torch.tensor([[360.0, 270, 600, 370], [140, 210, 260, 390]])).diag() > 0.8).all()
    script["main"]()
    assert "image 1: labels []" in capsys.readouterr().out


def test_faster_torchvision_ssd_gives_torchvisions_losses_and_detections():
    detection = pytest.importorskip("torchvision.models.detection")
    torch.manual_seed(0)
    ssd = detection.ssdlite320_mobilenet_v3_large(weights_backbone=None, num_classes=4, detections_per_img=10)
    fast = example("faster_torchvision_ssd")["FastSSD"](ssd)
    images = [torch.rand(3, 200, 260), torch.rand(3, 90, 60)]
    targets = [
        {"boxes": torch.tensor([[20.0, 30, 120, 150], [150, 20, 250, 90]]), "labels": torch.tensor([1, 3])},
        {"boxes": torch.tensor([[5.0, 5, 50, 70]]), "labels": torch.tensor([2])},
    ]
    with torch.no_grad():
        for layer in ssd.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = 1.0  # else the untrained network gives nothing but ties in evaluation mode
        torch.testing.assert_close(fast.train()(images, targets), ssd(images, targets), rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(fast.eval()(images), ssd(images), rtol=1e-4, atol=1e-3)


def test_faster_torchvision_ssd_prints_equal_figures(capsys):
    pytest.importorskip("torchvision")
    example("faster_torchvision_ssd")["main"]()
    theirs, ours = (line.partition(": ")[2] for line in capsys.readouterr().out.splitlines())
    assert ours == theirs
