"""Decoding with SSD augmentation beside torchvision, and reading generated sets of COCO's and VOC's size."""

import itertools
import json
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import numpy as np
import pytest
import torch
from torchvision import io, tv_tensors
from torchvision.transforms import v2

from benchmarks.inputs import real_data
from fastdet.data import DetectionDataset, read_dataset

WIDTH, HEIGHT, CLASSES = 640, 480, 80


@pytest.fixture(scope="module")
def bccd():
    return read_dataset(real_data("bccd")).splits["train"]


@pytest.fixture
def one_core():
    torch_threads, opencv_threads = torch.get_num_threads(), cv2.getNumThreads()
    torch.set_num_threads(1)
    cv2.setNumThreads(0)
    yield
    torch.set_num_threads(torch_threads)
    cv2.setNumThreads(opencv_threads)


def torchvision_loader(split):
    """torchvision's own SSD recipe, on uint8 tensors throughout, which is its fastest form."""
    transform = v2.Compose(
        [
            v2.RandomPhotometricDistort(),
            v2.RandomZoomOut(fill={tv_tensors.Image: (123, 117, 104), "others": 0}),
            v2.RandomIoUCrop(),
            v2.RandomHorizontalFlip(),
            v2.Resize((300, 300)),
            v2.SanitizeBoundingBoxes(),
        ]
    )
    records = list(split)

    def load(index):
        record = records[index]
        image = tv_tensors.Image(io.decode_image(str(record.path), mode="RGB"))
        boxes = tv_tensors.BoundingBoxes(torch.from_numpy(record.boxes), format="XYXY", canvas_size=image.shape[1:])
        image, target = transform(image, {"boxes": boxes, "labels": torch.from_numpy(record.labels)})
        return image, target["boxes"], target["labels"]

    return load


def fastdet_loader(split):
    return DetectionDataset(split, 300, "ssd").__getitem__


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torchvision")
@pytest.mark.benchmark(group="decode and SSD augmentation, one bccd image")
@pytest.mark.parametrize("loader", [fastdet_loader, torchvision_loader], ids=["fastdet", "torchvision"])
def test_decode_and_augment(benchmark, bccd, one_core, loader):
    torch.manual_seed(0)
    load, indices = loader(bccd), itertools.cycle(range(len(bccd)))
    # Samples differ widely in cost, so each round is the mean of many.
    image, boxes, labels = benchmark.pedantic(lambda: load(next(indices)), iterations=41, rounds=10, warmup_rounds=1)
    assert (image.shape, image.dtype, len(boxes)) == ((3, 300, 300), torch.uint8, len(labels))


def write_images(folder, count):
    """Hard links to a few real JPEG files: every one is opened and checked, from the page cache."""
    folder.mkdir(parents=True)
    for number in range(count):
        path = folder / f"{number:012}.jpg"
        if number % 1000 == 0:
            coarse = np.random.default_rng(number).integers(256, size=(30, 40, 3), dtype=np.uint8)
            cv2.imwrite(str(original := path), cv2.resize(coarse, (WIDTH, HEIGHT)))
        else:
            path.hardlink_to(original)


def random_objects(images, boxes):
    """Rows of image, class, x, y, width and height, in image order."""
    low, high = (0, 0, 1, 1, 2, 2), (images, CLASSES, WIDTH // 2, HEIGHT // 2, WIDTH // 2, HEIGHT // 2)
    return sorted(np.random.default_rng(0).integers(low, high, size=(boxes, 6)).tolist())


def objects_by_image(images, boxes):
    return itertools.groupby(random_objects(images, boxes), key=lambda row: row[0])


def write_coco(root, images, boxes):
    write_images(root / "train2017", images)
    # Polygons of this length make the file as large as the real instances_train2017.json.
    polygon = json.dumps([[100.25] * 52])
    annotations = ",".join(
        f'{{"segmentation": {polygon}, "area": {w * h}.5, "iscrowd": 0, "image_id": {image}, '
        f'"bbox": [{x}.25, {y}.25, {w}.25, {h}.25], "category_id": {label}, "id": {number}}}'
        for number, (image, label, x, y, w, h) in enumerate(random_objects(images, boxes))
    )
    entries = json.dumps(
        [{"id": n, "file_name": f"{n:012}.jpg", "width": WIDTH, "height": HEIGHT} for n in range(images)]
    )
    categories = json.dumps([{"id": label, "name": f"class {label}"} for label in range(CLASSES)])
    document = f'{{"images": {entries}, "annotations": [{annotations}], "categories": {categories}}}'
    (root / "annotations").mkdir()
    (root / "annotations/instances_train2017.json").write_text(document)


def write_voc(root, images, boxes):
    write_images(root / "JPEGImages", images)
    (root / "Annotations").mkdir()
    objects = {image: list(rows) for image, rows in objects_by_image(images, boxes)}
    for image in range(images):
        elements = "".join(
            f"<object><name>class {label}</name><pose>Left</pose><truncated>0</truncated><difficult>0</difficult>"
            f"<bndbox><xmin>{x}</xmin><ymin>{y}</ymin><xmax>{x + w}</xmax><ymax>{y + h}</ymax></bndbox></object>\n"
            for _, label, x, y, w, h in objects.get(image, [])
        )
        size = f"<size><width>{WIDTH}</width><height>{HEIGHT}</height><depth>3</depth></size>"
        (root / f"Annotations/{image:012}.xml").write_text(f"<annotation>{size}\n{elements}</annotation>")
    (root / "ImageSets/Main").mkdir(parents=True)
    (root / "ImageSets/Main/train.txt").write_text("".join(f"{image:012}\n" for image in range(images)))


def write_yolo(root, images, boxes):
    write_images(root / "images/train", images)
    (root / "labels/train").mkdir(parents=True)
    for image, rows in objects_by_image(images, boxes):
        lines = (
            f"{label} {(x + w / 2) / WIDTH:.6f} {(y + h / 2) / HEIGHT:.6f} {w / WIDTH:.6f} {h / HEIGHT:.6f}\n"
            for _, label, x, y, w, h in rows
        )
        (root / f"labels/train/{image:012}.txt").write_text("".join(lines))
    (root / "data.yaml").write_text(f"train: images/train\nnames: {list(range(CLASSES))}\n")


@pytest.mark.benchmark(group="reading a large set")
@pytest.mark.parametrize(
    ("write", "images", "boxes"),
    [(write_coco, 120_000, 860_000), (write_voc, 20_000, 60_000), (write_yolo, 120_000, 860_000)],
    ids=["coco", "voc", "yolo"],
)
def test_read_large_set(benchmark, write, images, boxes):
    with TemporaryDirectory() as root:
        write(Path(root), images, boxes)
        train, val, _ = benchmark.pedantic(lambda: read_dataset(root).for_training(), rounds=1)
    assert (len(train) + len(val), len(train.boxes) + len(val.boxes)) == (images, boxes)
