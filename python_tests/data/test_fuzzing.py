"""Damaged files give valid records or our own error. FASTDET_FUZZ_CASES sets the number of cases per layout."""

import os
import random
import re

import numpy as np
import pytest

from fastdet.data import DetectionDataset, check_dataset

from .test_layouts import cvat_darknet, cvat_ultralytics
from .writers import (
    LAYOUT_WRITERS,
    SCENES,
    coco_document,
    exif_orientation,
    labelme_document,
    write,
    write_coco,
    write_cvat,
    write_image,
    write_json,
    write_labelme,
)

CASES = int(os.environ.get("FASTDET_FUZZ_CASES", "100"))

TOKENS = [
    *b'0 -1 1.5 1e308 -1e308 1e-320 nan inf null true [] {} [[0]] "" "x" ~ . .. *a &a !!binary &#0; <a/> %00'.split(),
    *(b"", b"\0", b"\xff", b"\n", b"9" * 5000, b"\\ud800", b'"\\ud800"', "²".encode(), "犬".encode()),
]


def coco_without_boxes(root):
    document = coco_document(SCENES["train"])
    first, second, third = document["annotations"]
    first |= {"bbox": [], "segmentation": [[8, 4, 24, 4, 24, 20]]}
    second |= {"bbox": None, "segmentation": {"size": [32, 64], "counts": "T8`0`0000000lb1"}}
    third |= {"attributes": {"rotation": 30}}
    write_json(write_coco(root) / "annotations/instances_train2017.json", document)
    return root


def cvat_shapes(root):
    shapes = """<ellipse label="dog" cx="30" cy="16" rx="9" ry="4" rotation="30"/>
        <polygon label="cat" points="1,2;30,4;6,25"/><mask label="cat" left="3" top="4" width="5" height="6"/>"""
    file = write_cvat(root) / "annotations.xml"
    write(file, file.read_text().replace("</image>", shapes + "</image>"))
    return root


def labelme_shapes(root):
    write_labelme(root)
    for stem, kind in {"a": "polygon", "b": "circle", "empty": "mask"}.items():
        document = labelme_document(SCENES["train"]["a"] * 2, shape_type=kind, group_id=1)
        write_json(root / f"train/{stem}.json", document)
    return root


def damage(content, rng):
    start, other = rng.randrange(len(content) + 1), rng.randrange(len(content) + 1)
    words = list(re.finditer(rb'[\w.]+|"[^"]*"', content))
    kind = rng.randrange(8)
    if kind == 0:
        return content[:start]
    if kind == 1:
        return content[:start] + content[other:]
    if kind == 2 or not words:
        return content[:start] + rng.randbytes(1) + content[start + 1 :]
    word = rng.choice([word for word in words if kind < 6 and word[0][:1].isdigit()] or words)
    return content[: word.start()] + rng.choice(TOKENS) + content[word.end() :]


def assert_valid(report):
    assert str(report).endswith("can be trained on." if report.trainable else "cannot be trained on.")
    assert report.dataset is not None or not report.trainable
    if report.dataset is not None:
        assert report.totals.images.found == 5
    for split in report.splits.values():
        boxes = split.normalized_boxes
        assert ((boxes[:, :2] >= 0) & (boxes[:, 2:] >= boxes[:, :2]) & (boxes[:, 2:] <= 1)).all()
        assert ((split.labels >= 0) & (split.labels < len(split.classes)) & np.isfinite(split.area)).all()
        if report.dataset is not None:
            assert all(image.shape == (3, 8, 8) for image, _, _ in DetectionDataset(split, 8))


@pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:::PIL")
@pytest.mark.parametrize(
    "layout", [*LAYOUT_WRITERS, cvat_darknet, cvat_ultralytics, coco_without_boxes, cvat_shapes, labelme_shapes]
)
def test_damaged_files(tmp_path, layout):
    rng = random.Random(layout.__name__)
    files = sorted(path for path in layout(tmp_path).rglob("*") if path.is_file())
    images = [path for path in files if path.suffix == ".jpg"]
    for image, file_format in zip(images, ["JPEG", "PNG", "TIFF", "BMP", "WEBP"], strict=True):
        write_image(image, format=file_format, exif=exif_orientation(1))
    outcomes = set()
    for _ in range(CASES):
        file = rng.choices(files, [0.3 if path in images else 1 for path in files])[0]
        clean = file.read_bytes()
        file.write_bytes(damage(damage(clean, rng) if rng.random() < 0.3 else clean, rng))
        report = check_dataset(tmp_path)
        assert_valid(report)
        outcomes.add(report.trainable)
        file.write_bytes(clean)
    assert outcomes == {True, False}
