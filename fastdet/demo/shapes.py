"""A generated data set: circles, squares and triangles of any colour, so that only their form tells them apart."""

import json
from collections.abc import Mapping
from pathlib import Path

import cv2
import numpy as np

from fastdet.data.images.decoding import Pixels

CLASSES = ("circle", "square", "triangle")
IMAGE_SIDE = 224
_SIDES = (36, 96)
_MOST_SHAPES = 5


def write_shapes(folder: Path, split_sizes: Mapping[str, int], seed: int = 0) -> None:
    """Writes one folder per split, with its images and a COCO file."""
    rng = np.random.default_rng(seed)
    categories = [{"id": label + 1, "name": name} for label, name in enumerate(CLASSES)]
    for split, size in split_sizes.items():
        (folder / split).mkdir(parents=True)
        images = [
            {"id": number, "file_name": f"{number:04}.jpg", "width": IMAGE_SIDE, "height": IMAGE_SIDE}
            for number in range(1, size + 1)
        ]
        annotations: list[dict[str, object]] = []
        for image in images:
            pixels, shapes = _scene(rng)
            (folder / split / str(image["file_name"])).write_bytes(cv2.imencode(".jpg", pixels)[1].tobytes())
            for label, x, y, side in shapes:
                ids = {"id": len(annotations) + 1, "image_id": image["id"], "category_id": label + 1}
                annotations.append({**ids, "bbox": [x, y, side, side]})
        content = {"images": images, "annotations": annotations, "categories": categories}
        (folder / split / "annotations.json").write_text(json.dumps(content))


def _scene(rng: np.random.Generator) -> tuple[Pixels, list[tuple[int, int, int, int]]]:
    """Bright shapes that do not touch, on dark clouds; and each one's label, left, top and side."""
    clouds = rng.integers(0, 110, (5, 5, 3), dtype=np.uint8)
    pixels = np.asarray(cv2.resize(clouds, (IMAGE_SIDE, IMAGE_SIDE), interpolation=cv2.INTER_CUBIC), np.uint8)
    covered = np.zeros((IMAGE_SIDE, IMAGE_SIDE), dtype=bool)
    shapes = []
    for _ in range(_MOST_SHAPES):
        side = int(rng.integers(*_SIDES)) | 1  # odd, so that a circle has a centre pixel
        x, y = rng.integers(0, IMAGE_SIDE - side, 2).tolist()
        place = np.s_[y : y + side, x : x + side]
        if not covered[place].any():
            covered[place] = True
            label = int(rng.integers(len(CLASSES)))
            colour = rng.permutation([255, *rng.integers(70, 256, 2)]).tolist()
            _draw_shape(pixels[place], CLASSES[label], colour)
            shapes.append((label, x, y, side))
    return pixels, shapes


def _draw_shape(patch: Pixels, name: str, colour: list[int]) -> None:
    middle, last = len(patch) // 2, len(patch) - 1
    if name == "circle":
        cv2.circle(patch, (middle, middle), middle, colour, cv2.FILLED, cv2.LINE_AA)
    elif name == "triangle":
        cv2.fillConvexPoly(patch, np.array([[middle, 0], [last, last], [0, last]]), colour, cv2.LINE_AA)
    else:
        patch[:] = colour
