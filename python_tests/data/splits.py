"""Splits made in memory."""

import numpy as np

from fastdet.data.records import PackedStrings, Split


def split_of(images, paths=None, classes=("thing",)):
    """From each image's `(width, height, boxes)`. A box may have its label as a fifth number."""
    rows = np.array([[*box, 0][:5] for _, _, boxes in images for box in boxes], np.float32).reshape(-1, 5)
    numbers = [str(number) for number in range(len(images))]
    return Split(
        classes,
        None,
        PackedStrings.pack(map(str, paths or numbers)),
        PackedStrings.pack(numbers),
        *(np.array([image[axis] for image in images]) for axis in (0, 1)),
        np.cumsum([0, *(len(boxes) for _, _, boxes in images)]),
        rows[:, :4].copy(),
        rows[:, 4].astype(np.int64),
        *np.zeros((2, len(rows)), bool),
        (rows[:, 2:4] - rows[:, :2]).prod(axis=1),
    )
