"""Safe reading of users' YAML files."""

from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import yaml

from fastdet.errors import FastdetError

MAX_YAML_BYTES = 1 << 20
MAX_YAML_DEPTH = 32
MAX_YAML_VALUES = 100_000  # Counted with aliases written out, since a few lines of them can stand for billions.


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
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, OverflowError) as error:
        if isinstance(error.__context__, UnicodeDecodeError):
            line = content.count(b"\n", 0, getattr(error, "position", 0)) + 1
            raise FastdetError(f"{path}: is not UTF-8 text, in line {line}; save it as UTF-8") from error
        cause = " ".join(str(error).replace('in "<byte string>", ', "at ").split())
        raise FastdetError(f"{path}: is not usable YAML: {cause}") from error


@dataclass
class _OpenCollection:
    start: yaml.CollectionStartEvent
    values_before: int
    children: int = 0
    keys: set[str] = field(default_factory=set)

    def add(self, event: yaml.NodeEvent) -> None:
        is_key = isinstance(self.start, yaml.MappingStartEvent) and self.children % 2 == 0
        self.children += 1
        if is_key and isinstance(event, yaml.ScalarEvent):
            if event.value in self.keys:  # PyYAML would silently keep the last.
                raise ValueError(f"the key {event.value!r} appears twice")
            self.keys.add(event.value)


def _check_structure(content: bytes) -> None:
    """Judge tags, keys, depth and size from the parser's events, before anything is built."""
    values = 0
    anchor_sizes: dict[str | None, int] = {}
    stack: list[_OpenCollection] = []
    for event in yaml.parse(content, yaml.SafeLoader):
        if (tag := getattr(event, "tag", None)) not in yaml.SafeLoader.yaml_constructors:
            raise ValueError(f"the tag {tag!r} is not plain data")
        if isinstance(event, yaml.NodeEvent):
            if stack:
                stack[-1].add(event)
            values += anchor_sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if isinstance(event, yaml.AliasEvent) and any(event.anchor == outer.start.anchor for outer in stack):
            raise ValueError(f"the alias *{event.anchor} contains itself")
        if isinstance(event, yaml.CollectionStartEvent):
            stack.append(_OpenCollection(event, values - 1))
        elif isinstance(event, yaml.CollectionEndEvent):
            closed = stack.pop()
            anchor_sizes[closed.start.anchor] = values - closed.values_before
        if len(stack) > MAX_YAML_DEPTH:
            raise ValueError(f"it is nested deeper than the limit of {MAX_YAML_DEPTH} levels")
        if values > MAX_YAML_VALUES:
            raise ValueError(f"it holds more than the limit of {MAX_YAML_VALUES:,} values")
