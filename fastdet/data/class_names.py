"""Class names: when two are the same class, and reading them from YAML."""

import os
import re
import unicodedata
from collections.abc import Iterable

from fastdet.data.problems import DatasetError
from fastdet.errors import FastdetError
from fastdet.yaml_files import load_yaml


def _tidy(name: str) -> str:
    """A name with composed accents, and single spaces for any run of white space or control codes."""
    return unicodedata.normalize("NFC", re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", name).strip())


def class_key(name: str) -> str:
    """What the spellings of one class share: case, spacing and Unicode composition do not count."""
    return _tidy(name).casefold()


class ClassNames:
    """Numbers classes as they first appear, and keeps each one's first spelling."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        self.names: list[str] = []
        self._labels: dict[str, int] = {}  # by class key, and by each spelling seen
        for name in names:
            self.label(name)

    def label(self, name: str) -> int:
        if name not in self._labels:
            self._labels[name] = self._labels.setdefault(class_key(name), len(self.names))
            if self._labels[name] == len(self.names):
                self.names.append(_tidy(name))
        return self._labels[name]


def load_yaml_mapping(file: str) -> dict[str, object]:
    """A YAML file's top-level keys, with every scalar as it was written. Anything but a mapping has none."""
    try:
        content = load_yaml(file, as_text=True)
    except FastdetError as error:
        raise DatasetError.in_file(file, str(error).removeprefix(f"{file}: ")) from error
    return content if isinstance(content, dict) else {}


def names_by_id(value: object, file: str, key: str) -> dict[int, str]:
    """Class names from a YAML list, or from a mapping of ids to names, loaded as text."""
    if isinstance(value, list):
        value = {str(index): name for index, name in enumerate(value)}
    if not isinstance(value, dict) or not value:
        raise DatasetError.in_file(file, f"`{key}` must be a list of class names, or map ids to names")
    for class_id, name in value.items():
        if not (class_id.isdecimal() and len(class_id) < 10 and isinstance(name, str) and name.strip()):
            raise DatasetError.in_file(file, f"entry {class_id!r} of `{key}` is not a class id with a name")
    return dict(sorted((int(class_id), name.strip()) for class_id, name in value.items()))


def read_class_names(path: str | os.PathLike[str]) -> tuple[str, ...]:
    """The class names under the key `classes` of a YAML file, in order."""
    file = os.fspath(path)
    names = names_by_id(load_yaml_mapping(file).get("classes"), file, "classes")
    classes = ClassNames()
    for position, name in enumerate(names.values()):
        if classes.label(name) != position:
            raise DatasetError.in_file(file, f"`classes` lists {name!r} twice")
    return tuple(classes.names)
