"""Seeded random shapes and hostile values, against the reference. `--cases N` runs N times as many."""

import random

import pytest
import torch

from python_tests.ops.support import (
    INF,
    NAN,
    assert_same,
    clustered_boxes,
    reference,
    ssd_case,
    to_priors,
    with_gradients,
    yolo_case,
)

SPECIAL = (NAN, INF, -INF, 0.0, -0.0, 1e30, -1e30, 3e38, 1e-30)


class Case(random.Random):
    def __init__(self, seed, largest):
        super().__init__(seed)
        torch.manual_seed(seed)
        self.largest = largest
        self.dtype = self.choice([torch.float32, torch.float32, torch.float64])

    def size(self, largest=None):
        """Spread evenly over the orders of magnitude."""
        return round((largest or self.largest) ** self.random())

    def threshold(self):
        return self.choice([0.0, 1.0, 0.5, 0.25, self.random(), self.random()])

    def spoil(self, values, special=SPECIAL):
        """The values, maybe rounded into ties, maybe with special ones among them."""
        if self.random() < 0.5:
            levels = self.choice([2, 16, 256])
            values = (values * levels).round() / levels
        special = torch.tensor(special, dtype=self.dtype)[torch.randint(len(special), values.shape)]
        return values.to(self.dtype).where(torch.rand(values.shape) >= self.choice([0, 0, 0.003, 0.1]), special)

    def boxes(self, *shape):
        count = torch.Size(shape).numel()
        boxes = clustered_boxes(count, self.size(), self.choice([0.02, 0.2, 0.9]), self.dtype)
        return self.spoil(boxes.view(*shape, 4))

    def truths(self, batch, classes):
        count = self.size(60)
        return self.boxes(batch, count), torch.randint(-1, classes, (batch, count))

    def detection_options(self):
        return {
            "score_threshold": self.choice([-INF, 0.0, 0.01, 0.5, 0.95]),
            "iou_threshold": self.threshold(),
            "top_k": self.choice([None, self.size()]),
            "max_detections": self.size(),
            "class_agnostic": self.random() < 0.3,
        }


def box_iou(case):
    batch = case.size(4)
    return (case.boxes(batch, case.size(300)), case.boxes(batch, case.size(300))), {}


def nms(case):
    count = case.size()
    return (case.boxes(count), case.spoil(torch.randn(count)), case.threshold()), {}


def batched_nms(case):
    (boxes, scores, threshold), _ = nms(case)
    return (boxes, scores, torch.randint(case.size(), scores.shape) * case.choice([1, -(2**40)]), threshold), {}


def match_priors(case):
    return (to_priors(case.boxes(case.size())), *case.truths(case.size(4), 3), case.threshold()), {}


def mine_hard_negatives(case):
    shape = case.size(4), case.size()
    return (case.spoil(torch.randn(shape)), torch.rand(shape) < case.random() ** 3, case.choice([3, 0.7, 40])), {}


def multiclass_nms(case):
    batch, rows, classes = case.size(3), case.size(case.largest // 3), case.size(12)
    return (case.boxes(batch, rows), case.spoil(torch.rand(batch, rows, classes))), case.detection_options()


def yolo_targets(case):
    classes = case.size(40)
    return (*case.truths(case.size(4), classes), classes, case.size(20), case.size(4)), {}


@pytest.fixture
def cases(ops, request):
    threads = torch.get_num_threads()

    def generate():
        for seed in range(ops.size(25, 5) * request.config.getoption("--cases")):
            print("seed", seed)
            torch.set_num_threads(1 + seed % 3)
            yield Case(seed, ops.size(5000, 400))

    yield generate()
    torch.set_num_threads(threads)


@pytest.mark.parametrize(
    "make", [box_iou, nms, batched_nms, match_priors, mine_hard_negatives, multiclass_nms, yolo_targets]
)
def test_exact_operators(ops, cases, make):
    for case in cases:
        arguments, options = make(case)
        assert_same(*(getattr(backend, make.__name__)(*arguments, **options) for backend in (ops, reference)))


# The rest use exp or log. They run in float64, where rounding cannot reorder two values that differ.


def assert_close(ops, run):
    torch.testing.assert_close(run(ops), run(reference), rtol=1e-9, atol=1e-9, equal_nan=True)


def test_coding(ops, cases):
    for case in cases:
        case.dtype = torch.float64
        values = case.boxes(case.size(4), case.size(400))
        inputs = values, to_priors(case.boxes(values.shape[1]))
        assert_close(ops, lambda backend, inputs=inputs: backend.encode_boxes(*inputs))
        inputs = case.spoil(torch.randn(values.shape), SPECIAL[:5]), to_priors(clustered_boxes(values.shape[1], 9))
        assert_close(ops, lambda backend, inputs=inputs: backend.decode_boxes(*inputs))


def test_ssd(ops, cases):
    for case in cases:
        case.dtype = torch.float64
        batch, classes = case.size(4), case.size(100)
        offsets, logits, priors, _, _ = ssd_case(batch, case.size(case.largest // 2), 0, classes, case.dtype)
        inputs, options = (case.spoil(offsets, SPECIAL[:5]), logits, priors), case.detection_options()
        assert_close(ops, lambda backend, x=inputs, options=options: backend.ssd_detect(*x, **options))
        inputs = (offsets, logits), priors, *case.truths(batch, classes)
        options = {"iou_threshold": case.threshold(), "ratio": case.choice([0, 0.7, 3, 1000])}
        assert_close(
            ops, lambda backend, x=inputs, options=options: with_gradients(backend.multibox_loss, *x, **options)
        )


def test_yolo(ops, cases):
    for case in cases:
        classes = case.size(30)
        predictions, targets = yolo_case(case.size(5), case.size(9), case.size(4), classes, torch.float64)
        inputs, options = ([predictions], targets, classes), case.detection_options()
        assert_close(ops, lambda backend, x=inputs: with_gradients(backend.yolo_loss, *x))
        assert_close(ops, lambda backend, x=(predictions, classes), options=options: backend.yolo_detect(*x, **options))
