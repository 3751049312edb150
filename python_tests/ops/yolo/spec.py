import itertools

import numpy as np
import torch

from python_tests.ops.detection.spec import example_options, padded_detections
from python_tests.ops.oracles import iou
from python_tests.ops.specs import Spec, call
from python_tests.ops.support import random_truths, yolo_case


def grid_size(size):
    return round(size.rows**0.3)


def example_grids(size):
    return yolo_case(size.batch, grid_size(size), 2, size.classes)


def random_targets(case):
    classes = case.size(40)
    return call(*case.truths(case.size(4), classes), classes, case.size(20), case.size(4))


def random_grids(case):
    classes = case.size(30)
    return *yolo_case(case.size(5), case.size(9), case.size(4), classes, case.dtype), classes


def random_detection(case):
    predictions, _, classes = random_grids(case)
    return call(predictions, classes, **case.detection_options())


def plain_targets(boxes, labels, classes, size):
    grid = boxes.new_zeros(len(boxes), size, size, classes + 10)
    for image, truth in reversed((labels >= 0).nonzero().tolist()):
        x1, y1, x2, y2 = (boxes[image, truth] * size).tolist()
        x, y = (x1 + x2) / 2, (y1 + y2) / 2
        one_hot = [float(label == labels[image, truth]) for label in range(classes)]
        grid[image, int(y), int(x)] = boxes.new_tensor(one_hot + [1, x % 1, y % 1, x2 - x1, y2 - y1] * 2)
    return grid


def cells(grid):
    return itertools.product(*map(range, grid.shape[:3]))


def corners(x, y, width, height):
    return np.array([x - width / 2, y - height / 2, x + width / 2, y + height / 2])


def plain_loss(predictions, targets, classes):
    size, sums = predictions.shape[1], np.zeros(4)
    for cell in cells(predictions):
        got, wanted = predictions[cell].numpy(), targets[cell].numpy()
        slots, (present, x, y, w, h) = got[classes:].reshape(-1, 5), wanted[classes : classes + 5]
        sums[2] += (slots[:, 0] ** 2).sum()
        if present:
            truth = corners(*np.array([x, y, w, h]) / size)
            overlaps = [iou(corners(*slot[1:3] / size, *slot[3:] ** 2), truth) for slot in slots]
            errors = ((slots[:, 1:] - [x, y, (w / size) ** 0.5, (h / size) ** 0.5]) ** 2).sum(1)
            best = np.argmax(overlaps) if max(overlaps) > 0 else errors.argmin()
            confidence, class_error = slots[best, 0], ((got - wanted)[:classes] ** 2).sum()
            sums += [errors[best], (confidence - overlaps[best]) ** 2, -(confidence**2), class_error]
    return list(torch.from_numpy(sums * [5, 1, 0.5, 1] / len(predictions)))


def plain_detections(predictions, classes, **options):
    size, boxes, scores = predictions.shape[1], [], []
    for image, row, column in cells(predictions):
        cell = predictions[image, row, column].numpy()
        for confidence, x, y, w, h in cell[classes:].reshape(-1, 5):
            boxes.append(corners((column + x) / size, (row + y) / size, w * w, h * h))
            scores.append(confidence.clip(0, 1) * cell[:classes].clip(0, 1))
    tables = (torch.from_numpy(np.array(rows)).unflatten(0, (len(predictions), -1)) for rows in (boxes, scores))
    return padded_detections(*tables, **options)


SPECS = {
    "yolo_targets": Spec(
        example=lambda size: call(*random_truths(size.batch, size.truths, size.classes), size.classes, grid_size(size)),
        random=random_targets,
        oracle=plain_targets,
        exact=True,
        bad_values=[
            ("labels", torch.full((2, 5), 3), ValueError),
            ("boxes_per_cell", 0, ValueError),
            ("num_classes", 2**31, ValueError),
        ],
    ),
    "yolo_loss": Spec(
        example=lambda size: call(*example_grids(size), size.classes),
        random=lambda case: call(*random_grids(case)),
        oracle=plain_loss,
        differentiable=1,
        bad_values=[("coord_weight", -1, ValueError)],
    ),
    "yolo_detect": Spec(
        example=lambda size: call(example_grids(size)[0], size.classes, **example_options(size)),
        random=random_detection,
        oracle=plain_detections,
        onnx=True,
        free_axes={"predictions": [0]},
        bad_values=[("predictions", torch.ones(2, 3, 3, 12), ValueError)],
    ),
}
