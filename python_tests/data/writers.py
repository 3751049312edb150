"""Small data sets on disk, written without the code under test."""

import json

import numpy as np
from PIL import Image

WIDTH, HEIGHT = 64, 32
DOG, CAT = ("dog", (8, 4, 24, 20)), ("cat", (32, 8, 64, 32))
KITTEN = ("cat", (0, 16, 16, 32))

# Stems repeat between splits on purpose: only the folder tells such images apart.
SCENES = {
    "train": {"a": [DOG, CAT], "b": [CAT], "empty": []},
    "val": {"a": [DOG]},
    "test": {"c": [CAT, KITTEN]},
}


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_image(path, pixels=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.full((HEIGHT, WIDTH, 3), 90, np.uint8) if pixels is None else pixels).save(path, **options)
    return path


def exif_orientation(value):
    exif = Image.Exif()
    exif[0x0112] = value
    return exif


def voc_object(name, box, extra=""):
    x1, y1, x2, y2 = box
    corners = f"<xmin>{x1 + 1}</xmin><ymin>{y1 + 1}</ymin><xmax>{x2}</xmax><ymax>{y2}</ymax>"
    return f"<object>{extra}<name>{name}</name><bndbox>{corners}</bndbox></object>"


def voc_xml(objects, size=(WIDTH, HEIGHT)):
    """Line 1 opens the annotation, line 2 has the size, and each object has a line after that."""
    declared = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>" if size else ""
    rows = [item if isinstance(item, str) else voc_object(*item) for item in objects]
    return "\n".join(["<annotation><filename>other.jpg</filename>", declared, *rows, "</annotation>"])


def yolo_rows(objects, names=("dog", "cat")):
    rows = []
    for name, (x1, y1, x2, y2) in objects:
        values = (x1 + x2) / 2 / WIDTH, (y1 + y2) / 2 / HEIGHT, (x2 - x1) / WIDTH, (y2 - y1) / HEIGHT
        rows.append(f"{names.index(name)} {' '.join(map(str, values))}\n")
    return "".join(rows)


def coco_document(scenes, file_name="{}.jpg", ids=(("dog", 3), ("cat", 17))):
    images, annotations = [], []
    for number, (stem, objects) in enumerate(scenes.items()):
        images.append({"id": 10 * number, "file_name": file_name.format(stem), "width": WIDTH, "height": HEIGHT})
        for name, (x1, y1, x2, y2) in objects:
            bbox = [x1, y1, x2 - x1, y2 - y1]
            annotations.append(
                {"id": len(annotations), "image_id": 10 * number, "category_id": dict(ids)[name], "bbox": bbox}
            )
    return {"images": images, "annotations": annotations, "categories": [{"id": id, "name": name} for name, id in ids]}


def write_json(path, document):
    return write(path, json.dumps(document, indent=1, ensure_ascii=False))


def write_scenes(root, image, annotation=None, render=voc_xml, scenes=SCENES):
    """Write every scene to paths made from patterns with `{split}` and `{stem}`."""
    for split, images in scenes.items():
        for stem, objects in images.items():
            write_image(root / image.format(split=split, stem=stem))
            if annotation:
                write(root / annotation.format(split=split, stem=stem), render(objects))
    return root


def write_xml_folders(root):
    return write_scenes(root, "{split}/{stem}.jpg", "{split}/{stem}.xml")


def write_pascal_voc(root, image_folder="JPEGImages"):
    for split, images in SCENES.items():
        write(root / f"ImageSets/Main/{split}.txt", "".join(f"{split}-{stem}\n" for stem in images))
    return write_scenes(root, image_folder + "/{split}-{stem}.jpg", "Annotations/{split}-{stem}.xml")


def write_coco(root):
    for split, images in SCENES.items():
        write_json(root / f"annotations/instances_{split}2017.json", coco_document(images))
    return write_scenes(root, "{split}2017/{stem}.jpg")


def write_yolo(root):
    write(root / "data.yaml", "path: .\ntrain: images/train\nval: images/val\ntest: images/test\nnames: [dog, cat]\n")
    return write_scenes(root, "images/{split}/{stem}.jpg", "labels/{split}/{stem}.txt", yolo_rows)


LAYOUT_WRITERS = [write_pascal_voc, write_xml_folders, write_coco, write_yolo]


def write_one(root, objects, **xml_options):
    """A folder with one image and its XML file."""
    write_image(root / "a.jpg")
    write(root / "a.xml", voc_xml(objects, **xml_options))
    return root


def objects_of(record, classes):
    return [(classes[label], tuple(box)) for label, box in zip(record.labels, record.boxes.tolist(), strict=True)]


def scenes_of(dataset):
    """A data set in the form of `SCENES`."""
    return {
        name: {record.path.stem.removeprefix(f"{name}-"): objects_of(record, split.classes) for record in split}
        for name, split in dataset.splits.items()
    }


def causes(source):
    return "\n".join(map(str, source.problems))
