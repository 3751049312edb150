"""The page's tables, cut to what a person can read when there are many classes."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fastdet.evaluation.mistakes import BACKGROUND
from fastdet.evaluation.page.charts import Line, precision_against_recall
from fastdet.evaluation.scores import ClassScores

Confusion = Counter[tuple[int, int]]

_MATRIX_CLASSES, _CONFUSIONS, _CLASS_ROWS = 20, 10, 1500
_OTHERS = -2


class Cell(NamedTuple):
    total: int
    share: float  # of its row
    kind: str


class Matrix(NamedTuple):
    names: list[str]  # of the rows and columns, which end with any other classes and then the background
    classes: int  # how many of the names are single classes
    others: int
    cells: list[list[Cell]]


class ClassRow(NamedTuple):
    name: str
    false: int
    scores: ClassScores | None  # None for a class without objects
    curve: Line | None


class ClassTable(NamedTuple):
    rows: list[ClassRow]
    left_out: int


def confusion_matrix(counts: Confusion, names: Sequence[str]) -> Matrix:
    """Of the classes that occur. Past the limit, those with the fewest mistakes share a row and a column."""
    mistakes: Counter[int] = Counter()
    for pair, count in counts.items():
        for label in set(pair) - {BACKGROUND}:
            mistakes[label] += count * (pair[0] != pair[1])
    shown = sorted(sorted(mistakes, key=lambda label: (-mistakes[label], label))[:_MATRIX_CLASSES])
    others = len(mistakes) - len(shown)
    labels = [*shown, *[_OTHERS] * bool(others), BACKGROUND]

    merged: Confusion = Counter()
    for pair, count in counts.items():
        true, predicted = (label if label in labels else _OTHERS for label in pair)
        merged[true, predicted] += count

    def row(true: int) -> list[Cell]:
        total = sum(merged[true, predicted] for predicted in labels) or 1
        return [Cell(merged[true, own], merged[true, own] / total, _kind(true, own)) for own in labels]

    special = {_OTHERS: f"{others:,} more", BACKGROUND: "background"}
    return Matrix([special.get(own) or names[own] for own in labels], len(shown), others, list(map(row, labels)))


def _kind(true: int, predicted: int) -> str:
    if true == predicted:
        return "hit" if true >= 0 else "ignored"
    return "false" if true == BACKGROUND else "missed" if predicted == BACKGROUND else "confused"


def frequent_confusions(counts: Confusion, names: Sequence[str]) -> list[tuple[str, str, int]]:
    pairs = Counter({pair: count for pair, count in counts.items() if _kind(*pair) == "confused"})
    return [(names[true], names[predicted], count) for (true, predicted), count in pairs.most_common(_CONFUSIONS)]


def class_rows(
    by_label: Mapping[int, ClassScores], counts: Confusion, names: Sequence[str], threshold: float
) -> ClassTable:
    """The lowest F1 first, and last the classes that were detected but have no objects."""
    false: Counter[int] = Counter()
    for (true, predicted), count in counts.items():
        if predicted not in (true, BACKGROUND):
            false[predicted] += count
    labels = sorted(by_label, key=lambda label: (by_label[label].f1, -by_label[label].objects))
    labels += [label for label, _ in false.most_common() if label not in by_label]

    def row(label: int) -> ClassRow:
        scores = by_label.get(label)
        curve = precision_against_recall(scores.curve, threshold, steps=20) if scores else None
        return ClassRow(names[label], false[label], scores, curve)

    return ClassTable(list(map(row, labels[:_CLASS_ROWS])), len(labels[_CLASS_ROWS:]))
