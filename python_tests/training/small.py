"""A data set and a model that train in a fraction of a second."""

import cv2
import numpy as np
import yaml
from safetensors.torch import load_file

from python_tests.models.small import BODY

COLORS = {"red": (0, 0, 255), "green": (0, 255, 0), "blue": (255, 0, 0)}
STEPS_PER_EPOCH = 3


def write_squares(folder, classes=("red", "green"), train=10, val=5):
    """Dark 64-pixel images, each with one coloured square, as folders of VOC XML."""
    rng = np.random.default_rng(0)
    for split, count in {"train": train, "val": val}.items():
        (folder / split).mkdir(parents=True)
        for number in range(count):
            name, side = classes[number % len(classes)], int(rng.integers(20, 32))
            x, y = rng.integers(0, 64 - side, 2).tolist()
            image = rng.integers(60, size=(64, 64, 3), dtype=np.uint8)
            image[y : y + side, x : x + side] = COLORS[name]
            cv2.imwrite(str(folder / split / f"{number}.png"), image)
            box = f"<xmin>{x + 1}</xmin><ymin>{y + 1}</ymin><xmax>{x + side}</xmax><ymax>{y + side}</ymax>"
            (folder / split / f"{number}.xml").write_text(
                f"<annotation><object><name>{name}</name><bndbox>{box}</bndbox></object></annotation>"
            )
    return folder


def small_settings(folder):
    """A YOLOv1 with batch norm and dropout, so that both count in a comparison."""
    (folder / "body.yaml").write_text(yaml.safe_dump({"yolov1_architecture": BODY}))
    shape = {"input_size": 32, "grid_size": 2, "hidden": 16}
    machine = {"device": "cpu", "workers": 0, "progress": False}
    return {"model": "yolov1", "backbone": str(folder / "body.yaml"), "batch_size": 4, **shape, **machine}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def tensors_of(run):
    """The best model, and the last weights with their average and optimiser state."""
    return {name: load_file(run / f"{name}.safetensors") for name in ("model", "state")}
