"""Small models and inputs for the tests."""

import torch

from fastdet.models import SSD300, YOLOv1

TIMM_BACKBONE = "test_resnet"
BODY = [[3, 8, 2, 1], "M", [[1, 8, 1, 0], [3, 16, 1, 1], 2], [3, 16, 2, 1]]
BUILDERS = {
    "ssd": lambda classes: SSD300(len(classes), TIMM_BACKBONE, classes=classes),
    "ssd-shared": lambda classes: SSD300(
        len(classes), TIMM_BACKBONE, classes=classes, input_size=200, shared_head=True
    ),
    "yolo-conv": lambda classes: YOLOv1(len(classes), TIMM_BACKBONE, classes=classes, input_size=96, grid_size=4),
    "yolo-fc": lambda classes: YOLOv1(len(classes), BODY, classes=classes, input_size=32, grid_size=3, hidden=16),
}


def random_images(model, count=2):
    shape = (count, 3, model.input_size, model.input_size)
    return torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
