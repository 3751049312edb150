"""Class names: when two are the same class, and reading them from YAML."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

from fastdet.data.problems import DatasetError
from fastdet.errors import FastdetError
from fastdet.yaml_files import load_yaml


def tidy(name: str) -> str:
    """A name with composed accents, and single spaces for any run of white space or control codes."""
    return unicodedata.normalize("NFC", re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", name).strip())


def class_key(name: str) -> str:
    """What the spellings of one class share: case, spacing and Unicode composition do not count."""
    return tidy(name).casefold()


def match_classes(names: Sequence[str], known: Sequence[str]) -> list[int | None]:
    """Each name's position in `known`. Case does not count, unless either side tells classes apart by it."""
    spellings = [Counter(map(class_key, side)) for side in (names, known)]

    def identity(name: str) -> str:
        return tidy(name) if any(side[class_key(name)] > 1 for side in spellings) else class_key(name)

    positions = {identity(name): position for position, name in reversed(list(enumerate(known)))}
    return [positions.get(identity(name)) for name in names]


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
    classes = Counter(map(tidy, names.values()))
    if repeated := [name for name, count in classes.items() if count > 1]:
        raise DatasetError.in_file(file, f"`classes` lists {repeated[0]!r} twice")
    return tuple(classes)
