"""Feeding a split to a model."""

from collections.abc import Callable, Sequence
from typing import Literal

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset, get_worker_info

from fastdet.data.images.augmentation import Augmentation, Boxes, SSDAugmentation, YoloAugmentation
from fastdet.data.images.decoding import Pixels, read_image
from fastdet.data.images.views import View
from fastdet.data.records import Split
from fastdet.errors import FastdetError
from fastdet.pixel_format import DEFAULT_PIXEL_FORMAT, PixelFormat

Sample = tuple[Tensor, Tensor, Tensor]
Labels = NDArray[np.int64]
Transform = Callable[[Pixels, Boxes, Labels, np.random.Generator], tuple[Pixels, Boxes, Labels]]

_RECIPES = {"ssd": SSDAugmentation(), "yolo": YoloAugmentation()}


class DetectionDataset(Dataset[Sample]):
    """Samples `(image, boxes, labels)` of a split, without its difficult and crowd objects.

    The image is uint8 RGB `[3, size, size]`, laid out channels-last; boxes are float32 corners `[n, 4]` in 0..1.
    An integer index augments afresh from torch's generator. The index `(epoch, index)` always gives the same sample.

    Args:
        split: The images.
        size: The model's input side; images are stretched to it.
        augmentation: "ssd", "yolo", an `Augmentation`, None to only resize, or a function from
            `(image [H, W, 3], pixel boxes, labels, numpy generator)` to `(image, pixel boxes, labels)`.
        seed: Tells apart the augmentations of runs that index by epoch.
        pixel_format: How 16-bit images are read; give the model's own. By default each has its own range.
    """

    def __init__(
        self,
        split: Split,
        size: int,
        augmentation: Literal["ssd", "yolo"] | Augmentation | Transform | None = None,
        seed: int = 0,
        pixel_format: PixelFormat = DEFAULT_PIXEL_FORMAT,
    ) -> None:
        if size < 1:
            raise FastdetError(f"size must be positive, got {size}")
        if isinstance(augmentation, str) and augmentation not in _RECIPES:
            raise FastdetError(f"unknown augmentation {augmentation!r}; choose from {', '.join(_RECIPES)}")
        self.split, self.size, self.seed, self.pixel_format = split, size, seed, pixel_format
        self.augmentation = _RECIPES[augmentation] if isinstance(augmentation, str) else augmentation

    def __len__(self) -> int:
        return len(self.split)

    def __getitem__(self, index: int | tuple[int, int]) -> Sample:
        if get_worker_info() is not None:
            cv2.setNumThreads(0)  # The workers already fill the cores.
        epoch, position = index if isinstance(index, tuple) else (None, index)
        record = self.split[position]
        image = read_image(record.path, self.pixel_format)
        boxes, labels = record.boxes[~record.ignore], record.labels[~record.ignore]
        if isinstance(self.augmentation, Augmentation):
            view = self.augmentation.draw(record.width, record.height, boxes, self._generator(epoch, position))
        else:
            if self.augmentation is not None:
                image, boxes, labels = self.augmentation(image, boxes, labels, self._generator(epoch, position))
                boxes, labels = np.asarray(boxes, np.float32).reshape(-1, 4), np.asarray(labels, np.int64)
            view = View((0, 0, image.shape[1], image.shape[0]))
        image, boxes, kept = view.render(image, boxes, self.size)
        return torch.from_numpy(image.transpose(2, 0, 1)), torch.from_numpy(boxes), torch.from_numpy(labels[kept])

    def _generator(self, epoch: int | None, position: int) -> np.random.Generator:
        if epoch is None:
            # A DataLoader seeds torch anew in each worker and epoch; a generator kept here would repeat itself.
            return np.random.default_rng(int(torch.randint(1 << 62, (), device="cpu")))
        return np.random.default_rng([self.seed % (1 << 64), epoch, position % len(self)])


def collate(samples: Sequence[Sample]) -> Sample:
    """Batch samples in the operators' form: images `[B, 3, H, W]` channels-last, boxes `[B, G, 4]`, labels `[B, G]`.

    `G` is the largest number of objects, and at least 1. Padding has the label -1 and a box of zeros.
    """
    # Inside a worker this stacks straight into shared memory.
    images = torch.utils.data.default_collate([image.permute(1, 2, 0) for image, _, _ in samples])
    most_objects = max(1, *(len(labels) for _, _, labels in samples))
    padded_boxes = np.zeros((len(samples), most_objects, 4), dtype=np.float32)
    padded_labels = np.full((len(samples), most_objects), -1, dtype=np.int64)
    for row, (_, boxes, labels) in enumerate(samples):
        padded_boxes[row, : len(labels)] = boxes.numpy()
        padded_labels[row, : len(labels)] = labels.numpy()
    return images.permute(0, 3, 1, 2), torch.from_numpy(padded_boxes), torch.from_numpy(padded_labels)
