import runpy
from pathlib import Path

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
