"""Which split a file or folder name stands for."""

import re
from collections import defaultdict
from collections.abc import Collection

STANDARD_SPLITS = ("train", "trainval", "val", "test")
# Words that say what a folder or file holds, and not whose it is.
ROLE_WORDS = re.compile(r"(jpeg)?images?|imgs?|labels?|annotations?|annots?|anns?|xmls?|jsons?", re.IGNORECASE)

_SPELLINGS = dict(zip(STANDARD_SPLITS, STANDARD_SPLITS, strict=True))
_SPELLINGS |= {"training": "train", "valid": "val", "validation": "val", "testing": "test"}
_FILLERS = {*_SPELLINGS, "data", "dataset", "instances", "list", "set", "split"}
_JOINED = re.compile(f"({'|'.join(_SPELLINGS)})(?=(data|images|imgs|list|set))", re.IGNORECASE)  # as in `testset`


def exact_split(name: str) -> str | None:
    """The standard split that a name spells, give or take case and a year: `Valid`, `train2017`."""
    return _SPELLINGS.get(re.sub(r"[\d_ -]", "", name.lower()))


def mentioned_split(name: str) -> str | None:
    """The one standard split among a name's words: `obj_train_data`, `fruitTest`, but also `test_tube`."""
    found = {_SPELLINGS[word] for word in _words(name) if word in _SPELLINGS}
    if found == {"train", "val"}:
        return "trainval"
    return found.pop() if len(found) == 1 else None


def sibling_splits(names: Collection[str]) -> tuple[dict[str, str], bool]:
    """The splits among the names of siblings, and whether they could as well be classes.

    Names that differ only in their split are splits: `fruit_train` and `fruit_test`, or `train` and `val_images`.
    """
    splits = {name: split for name in names if (split := mentioned_split(name))}
    subjects = {name: _subject(name) for name in names}
    families = defaultdict(set)
    for name in names:
        families[subjects[name]].add(splits.get(name))
    if divided := {subject for subject, family in families.items() if len(family - {None}) > 1}:
        return {name: split for name, split in splits.items() if subjects[name] in {*divided, ()}}, False
    if len(names) == 1:
        return {name: split for name, split in splits.items() if exact_split(name)}, False
    if len(splits) < len(names) or len(set(splits.values())) == 1:
        # `test_tube` is no split beside `beaker`, but beside `tube` it might be.
        splits = {
            name: split for name, split in splits.items() if None in families[subjects[name]] or not subjects[name]
        }
    return splits, not all(ROLE_WORDS.fullmatch(name) or (name in splits and not subjects[name]) for name in names)


def with_further_training(splits: dict[str, str], names: Collection[str]) -> dict[str, str]:
    """Beside a training split and another, `train_extra` or `night_train` trains too, and is not left out."""
    if "train" not in splits.values() or len(set(splits.values())) < 2:
        return splits
    return {name: "train" for name in names if mentioned_split(name) == "train"} | splits


def split_rank(name: str | None) -> int:
    """Sorts the standard splits first, training ahead of the rest."""
    return STANDARD_SPLITS.index(name) if name in STANDARD_SPLITS else len(STANDARD_SPLITS)


def _words(name: str) -> list[str]:
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W\d_A-Za-z]+", _JOINED.sub(r"\1 ", name))
    return [word.lower() for word in words]


def _subject(name: str) -> tuple[str, ...]:
    return tuple(word for word in _words(name) if word not in _FILLERS and not ROLE_WORDS.fullmatch(word))
