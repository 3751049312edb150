"""A YOLOv1 with weights set by hand, so that tests know each detection exactly.

It sees a 4 x 4 grid. A cell's mean red is its score for "red" and its mean green that for "green". The box is the
cell itself; full blue doubles its sides, which takes a border cell's box outside the image.
"""

import json

import cv2
import numpy as np
import torch
from torch import nn

from fastdet.models import YOLOv1

RED, GREEN = (255, 0, 0), (0, 255, 0)


@torch.no_grad()
def colour_detector():
    model = YOLOv1(
        2, [[16, 3, 16, 0]], classes=["red", "green"], head="conv", grid_size=4, boxes_per_cell=1, input_size=64
    )
    average, *identities, last = (layer for layer in model.modules() if isinstance(layer, nn.Conv2d))
    average.weight.zero_()[..., 2:14, 2:14] = torch.eye(3)[:, :, None, None] / 12**2  # resizing blurs the edges
    for layer in identities:
        nn.init.dirac_(layer.weight)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.reset_parameters()
    weights = last.weight.zero_()[..., 0, 0]
    weights[0, 0] = weights[1, 1] = 1
    weights[5:, 2] = 0.5**0.5 - 0.5
    last.bias.copy_(torch.tensor([0, 0, 1, 0.5, 0.5, 0.5, 0.5]))
    return model.eval()


def scene(*cells, width=160, height=80):
    """A black RGB image with each `(column, row, colour)` cell filled."""
    image = np.zeros((height, width, 3), dtype=np.uint8)
    for column, row, colour in cells:
        image[row * height // 4 : (row + 1) * height // 4, column * width // 4 : (column + 1) * width // 4] = colour
    return image


def save(image, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(cv2.imencode(path.suffix if path.suffix != ".jfif" else ".jpg", image[..., ::-1])[1].tobytes())
    return path


def save_video(images, path, codec="mp4v", rate=12.5):
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*codec), rate, images[0].shape[1::-1])
    for image in images:
        writer.write(cv2.cvtColor(image, cv2.COLOR_RGB2BGR))
    writer.release()
    return path


def save_coco_split(folder, count):
    """Each image has a red object that the detector finds, and a green one that was never painted.

    Class order, spelling and ids all differ from the model's. Image ids start at 100.
    """
    images, annotations = [], []
    for index in range(count):
        save(scene((index % 4, 0, RED)), folder / f"{index}.png")
        images.append({"id": 100 + index, "file_name": f"{index}.png", "width": 160, "height": 80})
        for category, box in [(17, [40 * (index % 4), 0, 40, 20]), (3, [0, 60, 40, 20])]:
            annotations.append({"id": len(annotations), "image_id": 100 + index, "category_id": category, "bbox": box})
    categories = [{"id": 3, "name": "Green"}, {"id": 17, "name": "Red"}]
    content = {"images": images, "annotations": annotations, "categories": categories}
    (folder / "annotations.json").write_text(json.dumps(content))
    return folder
