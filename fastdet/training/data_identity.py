"""Whether a data set is the one that a run was saved with, so that its scores still compare.

The set may move, its training labels may be corrected, and a few images, such as damaged ones, may be removed
or mended.
"""

import hashlib
import json
import math
import os
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastdet.data import Split
from fastdet.data.files import name_key
from fastdet.models.tensor_files import TensorFile

_MOST_REMOVED_SHARE = 0.1
_UNKNOWN = b"/"  # the objects of an image that cannot be read


def identity(train: Split, val: Split) -> dict[str, Tensor]:
    """For the state file, a hash per image: of its name, and for a validation image of its objects too."""
    objects = (
        np.column_stack([own.labels, own.ignore, np.rint(own.boxes)]).astype("<i8").tobytes() if own.width else _UNKNOWN
        for own in val
    )
    return {
        "data/train": _hashes(map(os.fsencode, _names(train))),
        "data/val": _hashes(os.fsencode(name) + own for name, own in zip(_names(val), objects, strict=True)),
    }


def difference(state: TensorFile, train: Split, val: Split) -> str | None:
    """Why the run cannot go on with these images, if it cannot. They must have the run's classes."""
    description: dict[str, Any] = state.description or {}
    counts, saved_counts = [len(train), len(val)], description["images"]
    for count, saved in zip(counts, saved_counts, strict=True):
        if not 0 <= saved - count <= math.ceil(_MOST_REMOVED_SHARE * saved):
            return f"the run had {saved_counts} training and validation images, and this set has {counts}"
    if description["format_version"] == 1:  # it has at most one hash of everything, which says nothing of a part
        is_part = counts != saved_counts or not val.widths.all()
        is_same = is_part or description.get("fingerprint") in (None, _format_1_hash(train, val))
    else:
        unknown = _hashes(os.fsencode(name) + _UNKNOWN for name in _names(val))
        was_unreadable = torch.isin(unknown, state.tensors["data/val"]).numpy()
        now = identity(train, val.subset(np.flatnonzero((val.widths > 0) & ~was_unreadable)))
        is_same = all(Counter(now[part].tolist()) <= Counter(state.tensors[part].tolist()) for part in now)
    return None if is_same else "the images' names or splits, or the validation images' objects, are not the run's"


def _names(split: Split) -> list[str]:
    return [name_key(os.path.basename(split.paths[index])) for index in range(len(split))]


def _hashes(contents: Iterator[bytes]) -> Tensor:
    return torch.tensor([int.from_bytes(hashlib.blake2b(own, digest_size=7).digest()) for own in contents])


def _format_1_hash(train: Split, val: Split) -> str:
    digest = hashlib.sha256(json.dumps([_names(train), _names(val)]).encode())
    for column in (val.offsets, val.labels, val.ignore, np.rint(val.boxes)):
        digest.update(column.astype("<i8").tobytes())
    return digest.hexdigest()
