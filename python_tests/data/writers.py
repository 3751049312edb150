"""Small data sets on disk, written without the code under test."""

import csv
import io
import json
from xml.sax.saxutils import quoteattr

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


def labelme_document(objects, image_path="", **shape_fields):
    shapes = [
        {"label": name, "points": [[x2, y1], [x1, y2]], "shape_type": "rectangle", "group_id": None, **shape_fields}
        for name, (x1, y1, x2, y2) in objects
    ]
    sizes = {"imageHeight": HEIGHT, "imageWidth": WIDTH}
    return {"version": "5.2.1", "flags": {}, "shapes": shapes, "imagePath": image_path, "imageData": None, **sizes}


def cvat_box(name, box, extra=""):
    return '<box label={} xtl="{}" ytl="{}" xbr="{}" ybr="{}" {}/>'.format(quoteattr(name), *box, extra)


def cvat_xml(subsets, file_name="{}.jpg", classes=("dog", "cat")):
    """Line 1 declares the labels, and each image's tags and shapes have a line each after that."""
    labels = "".join(f"<label><name>{name}</name><type>any</type></label>" for name in classes)
    lines = [f"<annotations><version>1.1</version><meta><project><labels>{labels}</labels></project></meta>"]
    for subset, scenes in subsets.items():
        for stem, objects in scenes.items():
            name = quoteattr(file_name.format(stem))
            lines.append(f'<image name={name} subset="{subset}" width="{WIDTH}" height="{HEIGHT}">')
            lines += [*(item if isinstance(item, str) else cvat_box(*item) for item in objects), "</image>"]
    return "\n".join([*lines, "</annotations>"])


def csv_table(scenes, file_name="{}.jpg", **dialect):
    writer = csv.writer(text := io.StringIO(), lineterminator="\n", **dialect)
    writer.writerow(["filename", "width", "height", "class", "xmin", "ymin", "xmax", "ymax"])
    for stem, objects in scenes.items():
        for name, box in objects or [("", [""] * 4)]:
            writer.writerow([file_name.format(stem), WIDTH, HEIGHT, name, *box])
    return text.getvalue()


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


def write_labelme(root):
    for split, images in SCENES.items():
        for stem, objects in images.items():
            write_json(root / split / f"{stem}.json", labelme_document(objects, f"{stem}.jpg"))
    return write_scenes(root, "{split}/{stem}.jpg")


def write_cvat(root):
    subsets = dict(zip(("Train", "Validation", "Test"), SCENES.values(), strict=True))
    write(root / "annotations.xml", cvat_xml(subsets))
    return write_scenes(root, "images/{split}/{stem}.jpg", scenes=subsets)


def write_csv(root):
    for split, images in SCENES.items():
        write(root / f"{split}_labels.csv", csv_table(images))
    return write_scenes(root, "{split}/{stem}.jpg")


LAYOUT_WRITERS = [write_pascal_voc, write_xml_folders, write_coco, write_yolo, write_labelme, write_cvat, write_csv]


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
