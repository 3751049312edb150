"""Knowing again the images that a run held out to validate on.

A seed repeats the choice only on the very same files: with one image more, it picks some that the model has learnt
from. So the model's notes keep a key for each of them.
"""

import hashlib
import os
from collections.abc import Collection

from fastdet.data import Split
from fastdet.data.files import name_key
from fastdet.errors import FastdetError

_TAIL_BYTES = 4096


def image_keys(split: Split) -> list[str]:
    """A short hash per image. It survives moving and relabelling, and tells apart files of one name."""
    return [_key(split.paths[index]) for index in range(len(split))]


def images_among(split: Split, keys: Collection[str]) -> Split:
    wanted = set(keys)
    return split.subset([index for index, key in enumerate(image_keys(split)) if key in wanted])


def _key(path: str) -> str:
    try:
        with open(path, "rb") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(size - _TAIL_BYTES, 0))
            label = os.fsencode(f"{name_key(os.path.basename(path))}/{size}/")
            return hashlib.blake2b(label + file.read(), digest_size=6).hexdigest()
    except OSError as error:
        raise FastdetError(f"Cannot read {path}: {error.strerror}") from error
