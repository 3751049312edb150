"""What became of each detection and object at one threshold. The hits are those of the Pascal VOC protocol."""

from collections import Counter
from collections.abc import Iterable
from enum import IntEnum, auto
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastdet.evaluation.inputs import Found, Truths
from fastdet.evaluation.overlaps import first_claims, nearest_truths
from fastdet.evaluation.voc import IOU_THRESHOLD, judge

BACKGROUND = -1
LOOSE_IOU = 0.1


class Outcome(IntEnum):
    HIT = auto()
    IGNORED = auto()  # a difficult object or a crowd, or a detection of one
    WRONG_CLASS = auto()  # both the object and the detection that took it for another class
    # False detections
    SECOND_LABEL = auto()  # on an object of another class, which a different detection took
    DUPLICATE = auto()
    LOOSE = auto()
    ON_NOTHING = auto()
    # Missed objects
    LOW_SCORE = auto()  # hit below the threshold
    NOT_FOUND = auto()


class Review(NamedTuple):
    """One image, with the detections above the threshold."""

    found: Found
    truths: Truths
    found_outcomes: NDArray[np.int64]
    truth_outcomes: NDArray[np.int64]
    true_labels: NDArray[np.int64]  # per detection, of the object that it took, or BACKGROUND

    @property
    def false(self) -> NDArray[np.bool_]:
        return self.found_outcomes >= Outcome.WRONG_CLASS

    @property
    def missed(self) -> NDArray[np.bool_]:
        """Not counting objects of a wrong class, which their false detections stand for."""
        return self.truth_outcomes > Outcome.WRONG_CLASS

    @property
    def mistakes(self) -> int:
        return int(self.false.sum() + self.missed.sum())


def review(everything: Found, truths: Truths, threshold: float) -> Review:
    verdicts, passed = judge(everything, truths), everything.scores > threshold
    found = everything.take(passed)
    hit, counted, overlaps = verdicts.hit[passed], verdicts.counted[passed], verdicts.overlaps[passed]

    truth_outcomes = np.where(truths.ignore, Outcome.IGNORED, Outcome.NOT_FOUND)
    truth_outcomes[verdicts.nearest[verdicts.hit]] = Outcome.LOW_SCORE
    truth_outcomes[verdicts.nearest[verdicts.hit & passed]] = Outcome.HIT
    other, other_overlaps = nearest_truths(found, truths, truth_outcomes > Outcome.WRONG_CLASS, same_class=False)
    is_confused = first_claims(found, other, counted & ~hit & (other_overlaps >= IOU_THRESHOLD))
    truth_outcomes[other[is_confused]] = Outcome.WRONG_CLASS

    causes = {
        Outcome.HIT: hit,
        Outcome.IGNORED: ~counted,
        Outcome.WRONG_CLASS: is_confused,
        Outcome.DUPLICATE: overlaps >= IOU_THRESHOLD,
        Outcome.SECOND_LABEL: nearest_truths(found, truths, ~truths.ignore, same_class=False)[1] >= IOU_THRESHOLD,
        Outcome.LOOSE: overlaps >= LOOSE_IOU,
    }
    true_labels = np.where(hit, found.labels, BACKGROUND)
    true_labels[is_confused] = truths.labels[other[is_confused]]
    found_outcomes = np.select(list(causes.values()), list(causes), Outcome.ON_NOTHING)
    return Review(found, truths, found_outcomes, truth_outcomes, true_labels)


def confusion(reviews: Iterable[Review]) -> Counter[tuple[int, int]]:
    """Counts by true and predicted label. Every counted object and detection is in exactly one."""
    counts: Counter[tuple[int, int]] = Counter()
    for image in reviews:
        counted = image.found_outcomes != Outcome.IGNORED
        counts.update(zip(image.true_labels[counted].tolist(), image.found.labels[counted].tolist(), strict=True))
        counts.update((label, BACKGROUND) for label in image.truths.labels[image.missed].tolist())
    return counts
