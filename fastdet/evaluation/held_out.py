"""Knowing again the images that a run held out to validate on.

A seed repeats the choice only on the very same files: with one image more, it picks some that the model has learnt
from. So the model's notes keep a key for each image that it was `trained_on` or that was `held_out`.
"""

import hashlib
import os
from collections.abc import Collection

from fastdet.data import Split
from fastdet.data.files import name_key
from fastdet.data.splits.division import HELD_OUT_SHARE, MAX_HELD_OUT_IMAGES, Choice
from fastdet.errors import FastdetError

_TAIL_BYTES = 4096


def image_keys(split: Split) -> list[str]:
    """A short hash per image. It survives moving and relabelling, and tells apart files of one name."""
    return [_key(split.paths[index]) for index in range(len(split))]


def same_images(keys: Collection[str]) -> Choice:
    wanted = set(keys)
    return lambda images: _positions(image_keys(images), wanted)


def unseen_images(held_out: Collection[str], trained_on: Collection[str]) -> Choice:
    """For training a model further: what it held out before, and the usual share of the images that are new to it."""

    def choose(images: Split) -> list[int]:
        keys, seen = image_keys(images), set(trained_on)
        known = seen.union(held_out)
        new = [key for key in keys if key not in known]
        if len(new) == len(keys):
            return []
        kept = [key for key in keys if key in known and key not in seen]
        added = new[: max(round(len(new) * HELD_OUT_SHARE), 0 if kept else 1)]
        return _positions(keys, set((kept + added)[:MAX_HELD_OUT_IMAGES]))

    return choose


def _positions(keys: list[str], wanted: set[str]) -> list[int]:
    return [position for position, key in enumerate(keys) if key in wanted]


def _key(path: str) -> str:
    try:
        with open(path, "rb") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(size - _TAIL_BYTES, 0))
            label = os.fsencode(f"{name_key(os.path.basename(path))}/{size}/")
            return hashlib.blake2b(label + file.read(), digest_size=6).hexdigest()
    except OSError as error:
        raise FastdetError(f"Cannot read {path}: {error.strerror}") from error
