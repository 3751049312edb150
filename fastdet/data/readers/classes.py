"""Numbering a data set's classes."""

from collections import Counter
from collections.abc import Callable, Iterable

from fastdet.data.class_names import class_key, tidy


class Classes:
    """Every spelling has a label of its own until `settle`: a later file may yet declare two to be different."""

    def __init__(self) -> None:
        self.spellings: list[str] = []
        self._labels: dict[str, int] = {}  # by each spelling, tidied and as written
        self._declared: set[int] = set()
        self._kept_apart: set[str] = set()  # class keys

    def label(self, name: str) -> int:
        if name not in self._labels:
            self._labels[name] = self._labels.setdefault(tidy(name), len(self.spellings))
            if self._labels[name] == len(self.spellings):
                self.spellings.append(tidy(name))
        return self._labels[name]

    def declare(self, names: Iterable[str]) -> list[int]:
        """A different label for each entry of a list. A name that repeats is numbered: `crane`, `crane (2)`."""
        counts: Counter[str] = Counter()
        for name in map(tidy, names):
            free = name
            while free in counts:
                counts[name] += 1
                free = f"{name} ({counts[name]})"
            counts[free] = 1
        self.keep_apart(counts)
        self._declared.update(labels := [self.label(name) for name in counts])
        return labels

    def keep_apart(self, names: Iterable[str]) -> None:
        keys = Counter(map(class_key, set(map(tidy, names))))
        self._kept_apart.update(key for key, count in keys.items() if count > 1)

    def settle(self, used: Iterable[int], order: Callable[[str], str]) -> list[list[int]]:
        """Each class as the labels of its spellings: the declared ones as declared, then the other used ones."""
        classes: dict[object, list[int]] = {}
        for label in sorted(self._declared) + sorted(set(used) - self._declared):
            key = class_key(self.spellings[label])
            classes.setdefault(label if key in self._kept_apart else key, []).append(label)
        names = {own[0]: "" if own[0] in self._declared else self.spellings[own[0]] for own in classes.values()}
        return sorted(classes.values(), key=lambda own: (order(names[own[0]]), names[own[0]]))
