"""Writing a data set as YOLO, Pascal VOC or COCO, laid out as LabelImg, CVAT and Label Studio each import it.

CVAT needs every image to be in a subset, so all are in `train`.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import yaml
from lxml import etree
from lxml.builder import E


class LabelledImage(NamedTuple):
    name: Path
    width: int
    height: int
    objects: list[tuple[int, list[float]]]  # each one's label, and its corners in the upright image's pixels


class LabelWriter(ABC):
    image_folder: str

    def __init__(self, root: Path, classes: Sequence[str]) -> None:
        self.root, self.classes = root, classes

    @abstractmethod
    def add(self, image: LabelledImage) -> None: ...

    @abstractmethod
    def finish(self) -> None: ...

    def _write(self, name: str, lines: Iterable[str]) -> None:
        (path := self.root / name).parent.mkdir(parents=True, exist_ok=True)
        with path.open("w", encoding="utf-8", newline="\n") as file:
            file.writelines(f"{line}\n" for line in lines)


class YoloWriter(LabelWriter):
    image_folder = "train/images"

    def add(self, image: LabelledImage) -> None:
        def row(label: int, x1: float, y1: float, x2: float, y2: float) -> str:
            centre = (x1 + x2) / 2 / image.width, (y1 + y2) / 2 / image.height
            sides = (x2 - x1) / image.width, (y2 - y1) / image.height
            return " ".join([str(label), *(f"{value:.7f}" for value in (*centre, *sides))])

        self._write(f"train/labels/{image.name.stem}.txt", (row(label, *box) for label, box in image.objects))

    def finish(self) -> None:
        description = {"train": self.image_folder, "names": dict(enumerate(self.classes))}
        self._write("data.yaml", [yaml.safe_dump(description, allow_unicode=True, sort_keys=False).rstrip()])
        self._write("train/classes.txt", self.classes)  # where Label Studio looks
        self._write("train/labels/classes.txt", self.classes)  # where LabelImg looks


class VocWriter(LabelWriter):
    image_folder = "JPEGImages"

    def __init__(self, root: Path, classes: Sequence[str]) -> None:
        super().__init__(root, classes)
        self._stems: list[str] = []

    def add(self, image: LabelledImage) -> None:
        size = E.size(E.width(str(image.width)), E.height(str(image.height)), E.depth("3"))
        annotation = E.annotation(E.folder(self.image_folder), E.filename(image.name.name), size, E.segmented("0"))
        for label, (x1, y1, x2, y2) in image.objects:
            corners = {"xmin": x1 + 1, "ymin": y1 + 1, "xmax": x2, "ymax": y2}  # 1-based and inclusive
            box = E.bndbox(*(E(tag, f"{value:.2f}") for tag, value in corners.items()))
            annotation.append(E.object(E.name(self.classes[label]), E.truncated("0"), E.difficult("0"), box))
        text = etree.tostring(annotation, encoding="unicode", pretty_print=True)
        self._write(f"Annotations/{image.name.stem}.xml", [text.rstrip()])
        self._stems.append(image.name.stem)

    def finish(self) -> None:
        self._write("ImageSets/Main/train.txt", self._stems)
        self._write("classes.txt", self.classes)
        if any(":" in name or name.startswith("#") for name in self.classes):  # which a label map cannot hold
            self._write("dataset_meta.json", [json.dumps({"labels": self.classes})])
        else:
            self._write("labelmap.txt", (f"{name}:::" for name in self.classes))


class CocoWriter(LabelWriter):
    image_folder = "images/train"

    def __init__(self, root: Path, classes: Sequence[str]) -> None:
        super().__init__(root, classes)
        self._images: list[dict[str, Any]] = []
        self._annotations: list[msgspec.Raw] = []  # encoded at once, as a dict takes five times the memory

    def add(self, image: LabelledImage) -> None:
        image_id = len(self._images) + 1
        self._images.append(
            {"id": image_id, "file_name": image.name.name, "width": image.width, "height": image.height}
        )
        for label, (x1, y1, x2, y2) in image.objects:
            width, height = round(x2 - x1, 2), round(y2 - y1, 2)
            ids = {"id": len(self._annotations) + 1, "image_id": image_id, "category_id": label + 1}
            shape = {"bbox": [x1, y1, width, height], "area": round(width * height, 2), "segmentation": []}
            self._annotations.append(msgspec.Raw(msgspec.json.encode(ids | shape | {"iscrowd": 0})))

    def finish(self) -> None:
        document = {
            "info": {"description": "Pre-labels, model-labelled by fastdet"},
            "licenses": [],
            "categories": [{"id": id, "name": name, "supercategory": ""} for id, name in enumerate(self.classes, 1)],
            "images": self._images,
            "annotations": self._annotations,
        }
        self._write("annotations/instances_train.json", [msgspec.json.encode(document).decode()])


WRITERS: dict[str, type[LabelWriter]] = {"yolo": YoloWriter, "voc": VocWriter, "coco": CocoWriter}
