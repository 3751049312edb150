"""The rules again as plain loops over Python floats, sharing nothing with any backend."""

import math

import torch


def ciou(a, b, eps=1e-7):
    (width_a, height_a), (width_b, height_b) = ((box[2] - box[0], box[3] - box[1] + eps) for box in (a, b))
    shared = math.prod(max(min(a[axis + 2], b[axis + 2]) - max(a[axis], b[axis]), 0) for axis in (0, 1))
    iou = shared / (width_a * height_a + width_b * height_b - shared + eps)
    diagonal = sum((max(a[axis + 2], b[axis + 2]) - min(a[axis], b[axis])) ** 2 for axis in (0, 1)) + eps
    shift = sum((a[axis] + a[axis + 2] - b[axis] - b[axis + 2]) ** 2 for axis in (0, 1)) / 4
    v = (2 / math.pi * (math.atan(width_a / height_a) - math.atan(width_b / height_b))) ** 2
    return iou - shift / diagonal - v * v / (1 - iou + v + eps)


def is_candidate(point, box, min_side):
    return all(
        abs(point[axis] - (box[axis] + box[axis + 2]) / 2) < max(box[axis + 2] - box[axis], min_side) / 2
        for axis in (0, 1)
    )


def assign_image(scores, predicted, points, boxes, labels, top_k=10, second_top_k=None, min_side=16.0):
    u, t, pickers = {}, {}, [[] for _ in points]
    for truth, (box, label) in enumerate(zip(boxes, labels, strict=True)):
        inside = [row for row, point in enumerate(points) if label >= 0 and is_candidate(point, box, min_side)]
        for row in inside:
            u[truth, row] = max(ciou(predicted[row], box), 0)
            t[truth, row] = scores[row][label] ** 0.5 * u[truth, row] ** 6
        for _, row in sorted((-t[truth, row], row) for row in inside if t[truth, row] > 0)[:top_k]:
            pickers[row].append(truth)
    owners = [
        min((-u[pair], pair[0]) for pair in u if pair[1] == row)[1] if len(truths) > 1 else max(truths, default=-1)
        for row, truths in enumerate(pickers)
    ]
    matches, targets = [-1] * len(points), [0.0] * len(points)
    for truth in range(len(boxes)):
        own = sorted((-t[truth, row], row) for row, owner in enumerate(owners) if owner == truth)[:second_top_k]
        for _, row in own:
            matches[row] = truth
            targets[row] = t[truth, row] * max(u[truth, other] for _, other in own) / (-own[0][0] + 1e-9)
    return matches, targets


def assign(scores, predicted, points, boxes, labels, **rule):
    images = zip(scores.tolist(), predicted.tolist(), boxes.tolist(), labels.tolist(), strict=True)
    results = [assign_image(*image[:2], points.tolist(), *image[2:], **rule) for image in images]
    matches, targets = zip(*results, strict=True)
    return torch.tensor(matches), torch.tensor(targets, dtype=torch.float64)


def loss(distances, logits, points, strides, boxes, labels, class_weights, **rule):
    """With several bins."""
    log_probabilities = distances.unflatten(2, (4, -1)).log_softmax(3)
    bins = log_probabilities.shape[3]
    sides = log_probabilities.exp() @ torch.arange(bins).double() * strides[:, None]
    predicted = torch.cat([points - sides[..., :2], points + sides[..., 2:]], dim=2)
    matches, targets = assign(logits.sigmoid(), predicted, points, boxes, labels, **rule)
    wanted_scores, box_loss, distance_loss = torch.zeros_like(logits), 0, 0
    for image, row in (matches >= 0).nonzero().tolist():
        truth, target, stride = boxes[image, matches[image, row]], targets[image, row], strides[row]
        wanted_scores[image, row, labels[image, matches[image, row]]] = target
        box_loss += target * (1 - ciou((predicted[image, row] / stride).tolist(), (truth / stride).tolist()))
        for side, distance in enumerate(torch.cat([points[row] - truth[:2], truth[2:] - points[row]]) / stride):
            lower, share = divmod(min(max(float(distance), 0), bins - 1.01), 1)
            below, above = log_probabilities[image, row, side, int(lower) : int(lower) + 2]
            distance_loss -= target * ((1 - share) * below + share * above) / 4
    entropy = torch.nn.functional.binary_cross_entropy_with_logits(
        logits, wanted_scores, class_weights, reduction="sum"
    )
    return [term / max(targets.sum(), 1) for term in (box_loss, entropy, distance_loss)]
