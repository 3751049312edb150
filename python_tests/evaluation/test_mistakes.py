import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastdet.evaluation import overlaps, score_detections
from fastdet.evaluation.mistakes import BACKGROUND, Outcome, confusion, review
from fastdet.evaluation.scores import as_arrays

CLASSES = ["cat", "dog", "fox"]


def at(column, shift=0):
    return [20 * column + shift, 0, 20 * column + 10 + shift, 10]


TRUTHS = [
    (at(0), 0, Outcome.HIT),
    (at(1), 0, Outcome.WRONG_CLASS),
    (at(2), 1, Outcome.LOW_SCORE),
    (at(3), 1, Outcome.NOT_FOUND),
    (at(4), 1, Outcome.IGNORED),
]
FOUND = [
    (at(0), 1, 0.95, Outcome.SECOND_LABEL),  # though it outscores the hit
    (at(0, 1), 0, 0.9, Outcome.HIT),
    (at(0), 0, 0.8, Outcome.DUPLICATE),
    (at(1), 2, 0.8, Outcome.WRONG_CLASS),
    (at(1), 1, 0.7, Outcome.SECOND_LABEL),
    (at(3, 5), 1, 0.7, Outcome.LOOSE),
    (at(4), 1, 0.7, Outcome.IGNORED),
    (at(9), 0, 0.6, Outcome.ON_NOTHING),
    (at(2), 1, 0.5, None),  # at the threshold, and so not above it
]


@pytest.mark.parametrize("pairs_at_once", [1, 1000])
def test_each_kind_of_mistake_by_hand(monkeypatch, pairs_at_once):
    monkeypatch.setattr(overlaps, "_PAIRS_AT_ONCE", pairs_at_once)
    found = dict(zip(("boxes", "labels", "scores"), zip(*FOUND, strict=True), strict=False))
    truths = dict(zip(("boxes", "labels"), zip(*TRUTHS, strict=True), strict=False), difficult=[0, 0, 0, 0, 1])
    (own,), (wanted,), _ = as_arrays([found], [truths], CLASSES)
    image = review(own, wanted, 0.5)
    assert image.found_outcomes.tolist() == [row[-1] for row in FOUND[:-1]]
    assert image.truth_outcomes.tolist() == [row[-1] for row in TRUTHS]
    assert image.mistakes == 8
    assert confusion([image]) == {(0, 0): 1, (0, 2): 1, (1, BACKGROUND): 2, (BACKGROUND, 0): 2, (BACKGROUND, 1): 3}

    scores = score_detections([found], [truths], CLASSES)
    assert (scores.precision, scores.recall, scores.f1) == pytest.approx((1 / 7, 1 / 4, 2 / 11))
    cat, dog = (scores.to_dict()["per_class"][name] for name in ("cat", "dog"))
    assert (cat["precision"], cat["recall"], cat["f1"], dog["f1"]) == pytest.approx((1 / 3, 1 / 2, 2 / 5, 0))
    assert score_detections([found], [truths], CLASSES, threshold=0.4).per_class["dog"].recall == 0.5
    assert score_detections([found], [truths], CLASSES, threshold=1).precision == 0


boxes, labels = st.builds(at, st.integers(0, 2), st.integers(0, 6)), st.integers(0, 2)
detections = st.lists(st.tuples(boxes, labels, st.sampled_from([0.2, 0.5, 0.7, 0.9])), max_size=8)
objects = st.lists(st.tuples(boxes, labels, *[st.sampled_from([0, 0, 0, 1])] * 2), max_size=5)


@given(st.lists(st.tuples(detections, objects), min_size=1, max_size=3))
def test_the_confusion_matrix_gives_the_same_figures_as_the_curves(images):
    def columns(rows, *keys):
        return {key: [row[position] for row in rows] for position, key in enumerate(keys)}

    found = [columns(own, "boxes", "labels", "scores") for own, _ in images]
    truths = [columns(own, "boxes", "labels", "difficult", "iscrowd") for _, own in images]
    matrix = np.zeros((4, 4), int)
    reviews = [review(*image, 0.5) for image in zip(*as_arrays(found, truths, CLASSES)[:2], strict=True)]
    for pair, count in confusion(reviews).items():
        matrix[pair] = count
    scores = score_detections(found, truths, CLASSES)
    assert matrix.sum() - matrix.trace() == sum(image.mistakes for image in reviews)
    assert scores.precision == pytest.approx(matrix.trace() / max(matrix[:, :3].sum(), 1))
    for name, row in scores.per_class.items():
        label = CLASSES.index(name)
        assert row.objects == matrix[label].sum()
        assert row.recall == pytest.approx(matrix[label, label] / row.objects)
        assert row.precision == pytest.approx(matrix[label, label] / max(matrix[:, label].sum(), 1))
