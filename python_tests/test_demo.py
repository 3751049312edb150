import socket
from pathlib import Path

import numpy as np

from fastdet.data import read_dataset, read_image
from fastdet.demo import run_demo
from fastdet.demo.shapes import write_shapes
from fastdet.drawing import class_colour


def test_each_generated_box_is_tight_around_a_shape_of_its_class(tmp_path):
    write_shapes(tmp_path, {"train": 8})
    split = read_dataset(tmp_path).splits["train"]
    filled_share = {"circle": np.pi / 4, "square": 1, "triangle": 1 / 2}
    for record in split:
        bright = read_image(record.path).max(axis=2) > 180
        for (x1, y1, x2, y2), label in zip(record.boxes.astype(int), record.labels, strict=True):
            assert abs(bright[y1:y2, x1:x2].mean() - filled_share[split.classes[label]]) < 0.07
    assert set(split.labels) == {0, 1, 2}


def test_the_demo_learns_offline_and_leaves_an_earlier_one_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(socket, "getaddrinfo")
    (tmp_path / "runs/demo").mkdir(parents=True)
    demo = run_demo(epochs=3, workers=0, progress=False)

    assert (demo.picture, list((tmp_path / "runs/demo").iterdir())) == (Path("runs/demo-2/detections.png"), [])
    assert demo.scores.ap50 > 0.9
    picture = read_image(demo.picture)
    assert all((picture == class_colour(label)).all(axis=2).sum() > 1000 for label in range(3))
    assert len(demo.timings) == 4
    assert all(text in str(demo) for text in ("triangle", "ssd_detect", "PyTorch fallback", str(demo.picture)))
