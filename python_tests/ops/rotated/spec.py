from functools import partial

import pytest
import torch

from python_tests.ops.specs import Spec, call


def rotated_boxes(*shape, largest=0.5, dtype=torch.float32):
    values = torch.rand(*shape, 5, dtype=dtype)
    return torch.cat([values[..., :2], (0.1 + 0.9 * values[..., 2:4]) * largest, values[..., 4:] * 720 - 360], dim=-1)


def clustered(count, clusters, largest=0.1, dtype=torch.float32):
    boxes = rotated_boxes(clusters, largest=largest, dtype=dtype)[torch.randint(clusters, (count,))]
    spread = torch.cat([boxes[:, 2:4], boxes[:, 2:4], torch.full_like(boxes[:, :1], 60)], dim=1)
    return boxes + torch.randn(count, 5, dtype=dtype) * spread * 0.1


def polygon_ious(corners1, corners2):
    """Shapely's IoU for float64 corners `[...,4,2]` that broadcast."""
    shapely = pytest.importorskip("shapely")
    first, second = shapely.polygons(corners1.numpy()), shapely.polygons(corners2.numpy())
    shared = torch.as_tensor(shapely.area(shapely.intersection(first, second)))
    return shared / (torch.as_tensor(shapely.area(first) + shapely.area(second)) - shared)


def corners_of(boxes):
    """From the top left, clockwise on the screen."""
    radians = torch.from_numpy(boxes[..., 4].double().numpy() % 360).deg2rad()[..., None]
    along = torch.stack([radians.cos(), -radians.sin()], dim=-1) * boxes[..., None, 2:3] / 2
    across = torch.stack([radians.sin(), radians.cos()], dim=-1) * boxes[..., None, 3:4] / 2
    signs = torch.tensor([[-1, -1], [1, -1], [1, 1], [-1, 1]])
    return boxes[..., None, :2] + signs[:, :1] * along + signs[:, 1:] * across


def all_pairs(boxes1, boxes2, fmt="cxcywhr"):
    return polygon_ious(corners_of(boxes1).unsqueeze(-3), corners_of(boxes2).unsqueeze(-4))


def greedy(ious, scores, groups, threshold):
    conflicts, kept = ((ious > threshold) & (groups[:, None] == groups)).numpy(), []
    for row in sorted(range(len(scores)), key=lambda row: -scores[row]):
        if not conflicts[kept, row].any():
            kept.append(row)
    return torch.tensor(kept)


def nms_oracle(boxes, scores, *others):
    groups = others[0] if len(others) == 2 else torch.zeros(len(boxes))
    return greedy(all_pairs(boxes, boxes), scores, groups, others[-1])


def hostile(case, *shape):
    boxes = clustered(torch.Size(shape).numel(), case.size(), case.choice([0.02, 0.2, 0.9]), case.dtype)
    boxes[:, 4] = (boxes[:, 4] / 45).round() * 45 if case.random() < 0.3 else boxes[:, 4]
    return case.spoil(boxes.view(*shape, 5))


def random_pairs(case):
    batch, most = case.size(3), case.largest // 8
    rows = case.size(most)
    boxes = hostile(case, batch, rows + case.size(most))
    return call(boxes[:, :rows], boxes[:, rows:], fmt="cxcywhr")


def nms_example(size, grouped):
    groups = [torch.randint(size.classes + 1, (size.rows,))] if grouped else []
    return call(clustered(size.rows, size.rows // 2 + 1, largest=0.05), torch.rand(size.rows), *groups, 0.5)


def random_nms(case, grouped):
    count = case.size(case.largest // 5)
    groups = [torch.randint(case.size(), (count,)) * case.choice([1, -(2**40)])] if grouped else []
    return call(hostile(case, count), case.spoil(torch.randn(count)), *groups, case.threshold())


SPECS = {
    "rotated box_iou": Spec(
        example=lambda size: call(
            rotated_boxes(size.batch, size.rows), rotated_boxes(size.batch, size.truths), fmt="cxcywhr"
        ),
        random=random_pairs,
        oracle=all_pairs,
        form_of="box_iou",
        refuses_gradient=True,
        exact=True,
        scripts=True,
        integers=("boxes1", "boxes2"),
        free_axes={"boxes1": [0, 1], "boxes2": [0, 1]},
        bad_values=[("boxes2", torch.ones(3, 4), ValueError)],
    ),
    **{
        f"rotated {name}": Spec(
            example=partial(nms_example, grouped=grouped),
            random=partial(random_nms, grouped=grouped),
            oracle=nms_oracle,
            form_of=name,
            exact=True,
            fixed_shape=False,
            scripts=True,
            integers=("idxs",),
            bad_values=[("iou_threshold", 45, ValueError)],
        )
        for name, grouped in [("nms", False), ("batched_nms", True)]
    },
}
