"""Which split a file or folder name stands for."""

import re

STANDARD_SPLITS = ("train", "trainval", "val", "test")

_SPELLINGS = {
    **{name: name for name in STANDARD_SPLITS},
    "training": "train",
    "valid": "val",
    "validation": "val",
    "testing": "test",
}


def exact_split(name: str) -> str | None:
    """The standard split that a name spells, give or take case and a year: `Valid`, `train2017`."""
    return _SPELLINGS.get(re.sub(r"[\d_ -]", "", name.lower()))


def mentioned_split(name: str) -> str | None:
    """The one standard split among a name's words: `obj_train_data`, `fruitTest`, `instances_val2017`."""
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]
    found = {_SPELLINGS[word] for word in words if word in _SPELLINGS}
    if found == {"train", "val"}:
        return "trainval"
    return found.pop() if len(found) == 1 else None


def split_rank(name: str | None) -> int:
    """Sorts the standard splits first, training ahead of the rest."""
    return STANDARD_SPLITS.index(name) if name in STANDARD_SPLITS else len(STANDARD_SPLITS)
