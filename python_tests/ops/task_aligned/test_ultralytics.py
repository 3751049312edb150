"""Values and gradients against Ultralytics, on random outputs and on those of a head that has been trained."""

from functools import cache

import pytest
import torch

import fastdet
from benchmarks.ops import task_aligned as yolo
from python_tests.ops.support import with_gradients

# Not square, so that a swap of the axes shows. Some truths are smaller than a cell.
IMAGE_SIZE, CROWD, CLASSES = (96, 128), ((4, 16), (4, 90)), 5


@cache
def scene(bins, is_trained, batch):
    """Channels-first outputs, and the loss's other tensors."""
    torch.manual_seed(bins)
    points, strides = yolo.grid(*IMAGE_SIZE)
    constants = points, strides, *yolo.truths(batch, CROWD, CLASSES, *IMAGE_SIZE)
    outputs = yolo.head_outputs(batch, len(points), CLASSES, bins)
    if is_trained:
        peer = yolo.ultralytics_criterion(*outputs, *constants[2:], IMAGE_SIZE)
        features, head = torch.randn(batch, 96, len(points)), torch.nn.Conv1d(96, 4 * bins + CLASSES, 1)
        torch.nn.init.zeros_(head.weight)
        optimizer = torch.optim.Adam(head.parameters(), 0.01)
        for _ in range(40):
            changes = head(features).split([4 * bins, CLASSES], dim=1)
            trained = [start + change for start, change in zip(outputs, changes, strict=True)]
            optimizer.zero_grad()
            peer(*trained).sum().backward()
            optimizer.step()
        assert peer(*trained).sum() < 0.6 * peer(*outputs).sum()
        outputs = [output.detach() for output in trained]
    return outputs, constants


@pytest.mark.parametrize(
    ("bins", "options"),
    [(16, {}), (16, {"class_weights": torch.linspace(0.2, 3, CLASSES)}), (1, {}), (1, yolo.ONE_TO_ONE)],
    ids=["YOLO11", "class weights", "YOLO26", "YOLO26 one to one"],
)
def test_the_loss_and_its_gradients(ops, bins, options):
    for is_trained in ops.size([False, True], [True]):
        assert_same_loss(ops, *scene(bins, is_trained, ops.size(3, 1)), options)


def assert_same_loss(ops, outputs, constants, options):
    wanted = with_gradients(yolo.ultralytics_criterion(*outputs, *constants[2:], IMAGE_SIZE, **options), outputs)

    def loss(distances, logits):
        terms = ops.task_aligned_loss(distances.mT, logits.mT, *constants, image_size=IMAGE_SIZE, **options)
        return yolo.GAINS.box * terms.box, yolo.GAINS.cls * terms.classification, yolo.GAINS.dfl * terms.distance

    torch.testing.assert_close(with_gradients(loss, outputs), wanted, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("rule", [{}, {"top_k": 13, "alpha": 1.0, "eps": 1e-4}, {"second_top_k": 3, "beta": 2.0}])
def test_the_assignment(ops, rule):
    (distances, logits), (points, strides, boxes, labels) = scene(1, True, ops.size(3, 1))
    sides = distances.mT * strides[:, None]
    predicted = torch.cat([points - sides[..., :2], points + sides[..., 2:]], dim=2)
    arguments = logits.mT.sigmoid(), predicted, points, boxes, labels
    _, _, scores, _, columns = yolo.ultralytics_assignment(*arguments, **rule).call()
    matches, targets = ops.assign_task_aligned(*arguments, **rule)
    torch.testing.assert_close(targets, scores.sum(2), rtol=1e-4, atol=1e-7)
    assert (targets > 0).sum() > 5
    assert torch.equal(matches[targets > 0], columns[targets > 0])


def test_a_crowded_image_at_full_size():
    arguments = yolo.assignment_inputs(1, ((300, 300), yolo.DENSE[1]))
    peer = yolo.ultralytics_assignment(*arguments)
    (wanted,) = peer.read(peer.call())
    torch.testing.assert_close(fastdet.ops.assign_task_aligned(*arguments).targets, wanted, rtol=1e-4, atol=1e-7)
