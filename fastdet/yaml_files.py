"""Safe reading of users' YAML files."""

from os import PathLike
from pathlib import Path
from typing import Any

import yaml

from fastdet.errors import FastdetError

MAX_YAML_BYTES = 1 << 20
MAX_YAML_DEPTH = 32
MAX_YAML_VALUES = 200_000  # Counted with aliases written out, since a few lines of them can stand for billions.


def load_yaml(path: str | PathLike[str], *, as_text: bool = False) -> Any:
    """Read a YAML file into plain lists, dicts and scalars; no other object is ever constructed.

    With `as_text` every scalar stays the string that was written, so a class named `no` or `007` keeps its name.
    Raises `FastdetError`, naming the file, for anything unreadable or beyond the limits above.
    """
    try:
        with Path(path).open("rb") as file:
            content = file.read(MAX_YAML_BYTES + 1)
        if len(content) > MAX_YAML_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_YAML_BYTES:,} bytes")
        _check_structure(content)
        return yaml.load(content, yaml.BaseLoader) if as_text else yaml.safe_load(content)
    except OSError as error:
        raise FastdetError(f"{path}: cannot be read: {error.strerror}") from error
    # PyYAML lets the built-in errors escape from values that do not fit their tag, such as `!!bool maybe`.
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:
        cause = " ".join(str(error).replace('in "<byte string>", ', "at ").split())
        raise FastdetError(f"{path}: is not usable YAML: {cause}") from error


def _check_structure(content: bytes) -> None:
    """Bound depth and size from the parser's events, before anything is built."""
    values = 0
    anchor_sizes: dict[str | None, int] = {}
    open_collections: list[tuple[str | None, int]] = []
    for event in yaml.parse(content, yaml.SafeLoader):
        if isinstance(event, yaml.AliasEvent):
            if any(event.anchor == anchor for anchor, _ in open_collections):
                raise ValueError(f"the alias *{event.anchor} contains itself")
            values += anchor_sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.ScalarEvent):
            values += 1
        elif isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, values))
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, values_before = open_collections.pop()
            anchor_sizes[anchor] = values - values_before
        if len(open_collections) > MAX_YAML_DEPTH:
            raise ValueError(f"it is nested deeper than the limit of {MAX_YAML_DEPTH} levels")
        if values > MAX_YAML_VALUES:
            raise ValueError(f"it holds more than the limit of {MAX_YAML_VALUES:,} values")
