"""Feeding a split to a model."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from operator import attrgetter
from typing import Any, Literal

import cv2
import numpy as np
import torch
from cachetools import LRUCache
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset, get_worker_info

from fastdet.data.images.augmentation import Augmentation, Boxes, SSDAugmentation, YoloAugmentation
from fastdet.data.images.crops import draw_within, random_window
from fastdet.data.images.decoding import Pixels, read_image
from fastdet.data.images.views import View
from fastdet.data.records import Split
from fastdet.errors import FastdetError
from fastdet.framing import Framing, SizeLike, parse_size
from fastdet.pixel_format import DEFAULT_PIXEL_FORMAT, PixelFormat

Sample = tuple[Tensor, Tensor, Tensor]
Labels = NDArray[np.int64]
Transform = Callable[[Pixels, Boxes, Labels, np.random.Generator], tuple[Pixels, Boxes, Labels]]

_RECIPES = {"ssd": SSDAugmentation(), "yolo": YoloAugmentation()}
_MIXED_BYTES, _MOST_MIXED_IMAGES = 256 << 20, 32  # of the decoded images whose tiles are shuffled together
_CROPS_PER_PASS, _TILES_PER_CROP = 64, 8  # of one image; a huge one gives more, to be worth its decoding
_LEAST_VISIBLE_SIDE = 3  # pixels of the input

_tiles = lru_cache(maxsize=_MOST_MIXED_IMAGES)(Framing.tiles)


class DetectionDataset(Dataset[Sample]):
    """Samples `(image, boxes, labels)` of a split, without its difficult and crowd objects.

    The image is uint8 RGB `[3, height, width]`, laid out channels-last; boxes are float32 corners `[n, 4]` in 0..1.
    An integer index augments afresh from torch's generator. The index `(epoch, index)` always gives the same sample.

    Args:
        split: The images.
        size: The model's input size, to which images are stretched, or its `framing`. With tiles an image has a sample
            for each, and an augmentation moves most of them to random places around the objects.
        augmentation: "ssd", "yolo", an `Augmentation`, None to only resize, or a function from
            `(image [H, W, 3], pixel boxes, labels, numpy generator)` to `(image, pixel boxes, labels)`. With tiles
            the function gets a crop.
        seed: Tells apart the augmentations of runs that index by epoch.
        pixel_format: How 16-bit images are read; give the model's own. By default each has its own range.
        cache_bytes: Room for decoded images in each process. With tiles there is always enough for `shuffled`.

    Attributes:
        offsets: Image `i` has the samples `offsets[i]:offsets[i + 1]`.
    """

    def __init__(
        self,
        split: Split,
        size: SizeLike | Framing,
        augmentation: Literal["ssd", "yolo"] | Augmentation | Transform | None = None,
        seed: int = 0,
        pixel_format: PixelFormat = DEFAULT_PIXEL_FORMAT,
        cache_bytes: int = 0,
    ) -> None:
        if isinstance(augmentation, str) and augmentation not in _RECIPES:
            raise FastdetError(f"unknown augmentation {augmentation!r}; choose from {', '.join(_RECIPES)}")
        self.split, self.seed, self.pixel_format = split, seed, pixel_format
        self.framing = size if isinstance(size, Framing) else Framing(parse_size("size", size))
        self.augmentation = _RECIPES[augmentation] if isinstance(augmentation, str) else augmentation
        self.offsets = np.concatenate([[0], tile_counts(split, self.framing).cumsum()])
        largest = 3 * int((split.widths * split.heights).max(initial=1).clip(1))
        self._mixed_images = min(max(_MIXED_BYTES // largest, 1), _MOST_MIXED_IMAGES)
        if self.framing.tile is not None:
            cache_bytes = max(cache_bytes, self._mixed_images * largest)
        self._decoded: LRUCache[int, Pixels] = LRUCache(cache_bytes, attrgetter("nbytes"))

    def __len__(self) -> int:
        return int(self.offsets[-1])

    def image_of(self, index: int) -> int:
        """The position in the split of a sample's image."""
        return int(self.offsets.searchsorted(index, "right")) - 1

    def shuffled(self, rng: np.random.Generator, together: int = 1) -> NDArray[np.int64]:
        """The indices in a random order in which no image is decoded twice, as tiles mix among a few images only.

        Runs of `together` samples of one image stay whole, so that fewer workers have to decode it. An image with many
        tiles gives only some (`samples_per_pass`), or a short run would learn from a few images.
        """
        order = rng.permutation(len(self.split))
        if self.framing.tile is None:
            return order
        counts = np.diff(self.offsets)
        images = np.repeat(np.arange(len(counts)), counts)
        runs = rng.random(len(self))[np.arange(len(self)) // together]
        ranks = np.lexsort([rng.random(len(self)), images]) - self.offsets[images]  # a permutation within each image
        indices = np.lexsort([runs, order[images] // self._mixed_images])
        return np.asarray(indices[(ranks < samples_per_pass(counts)[images])[indices]])

    def __getitem__(self, index: int | tuple[int, int]) -> Sample:
        if get_worker_info() is not None:
            cv2.setNumThreads(0)  # The workers already fill the cores.
        epoch, sample = index if isinstance(index, tuple) else (None, index)
        sample = range(len(self))[sample]
        position, framing = self.image_of(sample), self.framing
        record = self.split[position]
        image, boxes, labels = self._read(position), record.boxes[~record.ignore], record.labels[~record.ignore]
        view = View(_tiles(framing, *image.shape[1::-1])[sample - self.offsets[position]].window)
        if self.augmentation is not None:
            rng, window = self._generator(epoch, sample), view.window
            if framing.tile is not None:
                window = random_window(framing, (record.width, record.height), window, boxes, labels, rng)
            if isinstance(self.augmentation, Augmentation):
                view = draw_within(self.augmentation, window, boxes, framing.size, rng)
            else:
                if framing.tile is not None:
                    image, boxes, kept = View(window).render(image, boxes, framing.size)
                    boxes, labels = boxes * np.array(framing.size * 2, np.float32), labels[kept]
                # A copy, as the function may change the image in place.
                image, boxes, labels = _checked(self.augmentation(image.copy(), boxes, labels, rng))
                view = View(framing.with_tiles(0).tiles(*image.shape[1::-1])[0].window)
        picture, boxes, kept = view.render(image, boxes, framing.size)
        labels = labels[kept]
        if framing.tile is not None:  # the coarse levels shrink small objects to nothing
            is_visible = ((boxes[:, 2:] - boxes[:, :2]) * framing.size).max(axis=1) >= _LEAST_VISIBLE_SIDE
            boxes, labels = boxes[is_visible], labels[is_visible]
        return torch.from_numpy(picture.transpose(2, 0, 1)), torch.from_numpy(boxes), torch.from_numpy(labels)

    def _read(self, position: int) -> Pixels:
        if (image := self._decoded.get(position)) is None:
            image = read_image(self.split.paths[position], self.pixel_format)
            if image.nbytes <= self._decoded.maxsize:
                self._decoded[position] = image
        return image

    def _generator(self, epoch: int | None, sample: int) -> np.random.Generator:
        if epoch is None:
            # A DataLoader seeds torch anew in each worker and epoch; a generator kept here would repeat itself.
            return np.random.default_rng(int(torch.randint(1 << 62, (), device="cpu")))
        return np.random.default_rng([self.seed % (1 << 64), epoch, sample])


def tile_counts(split: Split, framing: Framing) -> NDArray[np.int64]:
    """For each image. One whose header could not be read counts as one."""
    if framing.tile is None:
        return np.ones(len(split), np.int64)
    sizes = zip(split.widths.tolist(), split.heights.tolist(), strict=True)
    return np.array([len(_tiles(framing, *size)) if all(size) else 1 for size in sizes], np.int64)


def samples_per_pass(tiles: NDArray[np.int64]) -> NDArray[np.int64]:
    """What `DetectionDataset.shuffled` takes of images with this many tiles."""
    return np.asarray(np.minimum(tiles, np.maximum(tiles // _TILES_PER_CROP, _CROPS_PER_PASS)))


def _checked(result: Any) -> tuple[Pixels, Boxes, Labels]:
    """What a user's augmentation function returned. The error is no `FastdetError`, which would blame the image."""
    image, boxes, labels = map(np.asarray, result)
    boxes, labels = boxes.astype(np.float32).reshape(-1, 4), labels.astype(np.int64)
    if image.dtype != np.uint8 or image.shape[2:] != (3,) or not image.size or labels.shape != boxes.shape[:1]:
        raise ValueError(
            "An augmentation function must return a uint8 image [H, W, 3], boxes [n, 4] and labels [n]; got "
            f"{image.dtype} {list(image.shape)}, {list(boxes.shape)} and {list(labels.shape)}"
        )
    return image, boxes, labels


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
