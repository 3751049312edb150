import numpy as np
import pycocotools.mask
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastdet.evaluation import coco, overlaps, score_detections
from fastdet.evaluation.inputs import Found, Truths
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


def test_a_crowded_images_nearest_truths_are_those_of_the_whole_table():
    rng = np.random.default_rng(0)
    found, wanted = (np.hstack([rng.uniform(0, 900, (n, 2)), rng.lognormal(3, 0.8, (n, 2))]) for n in (1500, 600))
    found = Found(found, rng.integers(2, size=1500), rng.random(1500))
    crowd, among = rng.random((2, 600)) < [[0.1], [0.8]]
    truths = Truths(wanted, rng.integers(2, size=600), crowd, crowd, np.ones(600))
    table = pycocotools.mask.iou(found.boxes, wanted, crowd) * (found.labels[:, None] == truths.labels) * among
    nearest, best = overlaps.nearest_truths(found, truths, among)
    np.testing.assert_allclose(best, table.max(axis=1), atol=1e-12)
    np.testing.assert_allclose(table[np.arange(1500), nearest], best, atol=1e-12)


@pytest.mark.parametrize("seed", range(3))
def test_crowded_images_give_the_same_coco_figures_in_parts_as_whole(monkeypatch, seed):
    rng, found, truths = np.random.default_rng(seed), [], []
    for count in (300, 0, 40):
        starts = rng.uniform(0, 300, (count, 2))
        boxes, labels = np.hstack([starts, starts + rng.lognormal(3.5, 0.6, (count, 2))]), rng.integers(2, size=count)
        difficult, crowd = rng.random((2, count)) < 0.01
        truths.append({"boxes": boxes, "labels": labels, "difficult": difficult, "iscrowd": crowd})
        moved = np.tile(boxes, (3, 1)) + np.tile(rng.normal(0, 3, (3 * count, 2)), 2)
        found.append({"boxes": moved, "labels": np.tile(labels, 3), "scores": rng.random(3 * count).round(1)})
    whole = score_detections(found, truths, CLASSES)
    monkeypatch.setattr(coco, "_MOST_PAIRS", 0)
    monkeypatch.setattr(overlaps, "_GROUP", 16)
    assert 100 < whole.coco_limit < 450
    assert score_detections(found, truths, CLASSES).coco == pytest.approx(whole.coco, abs=1e-12)


@pytest.mark.parametrize("group", [1, 1000])
def test_each_kind_of_mistake_by_hand(monkeypatch, group):
    monkeypatch.setattr(overlaps, "_GROUP", group)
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
