from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torchvision.ops import box_convert, generalized_box_iou

from benchmarks.agreement import assert_agree
from benchmarks.cases import Benchmark, Case
from benchmarks.implementation import Implementation, compiled
from benchmarks.inputs import seed, truths

COSTS = {
    "uniform": lambda batch, rows, columns: torch.rand(batch, rows, columns),
    # Every column wants the same few rows, so each search visits nearly all that are taken.
    "favourite rows": lambda batch, rows, columns: 5 * torch.rand(batch, rows, 1) + torch.rand(batch, rows, columns),
    "rank one": lambda batch, rows, columns: torch.rand(batch, rows, 1) * torch.rand(batch, 1, columns),
    "equal": lambda batch, rows, columns: torch.ones(batch, rows, columns),
    "tied": lambda batch, rows, columns: torch.randint(4, (batch, rows, columns)).float(),
}


def costs(batch, rows, columns, kind="uniform", ragged=True):
    seed()
    counts = torch.randint(1, columns + 1, (batch,)) if ragged else torch.full((batch,), columns)
    return COSTS[kind](batch, rows, columns), counts


def as_rows(pairs, width):
    """From each problem's rows and columns."""
    result = torch.full((len(pairs), width), -1)
    for own, (rows, columns) in zip(result, pairs, strict=True):
        own[torch.as_tensor(columns)] = torch.as_tensor(rows).long()
    return result


def matrices(cost, counts):
    return [matrix[:, :count].double().contiguous() for matrix, count in zip(cost, counts, strict=True)]


def scipy_assignment(cost, counts):
    solve = pytest.importorskip("scipy.optimize").linear_sum_assignment
    if cost.is_cuda:
        return Implementation(
            lambda: [solve(own[:, :count]) for own, count in zip(cost.cpu(), counts.tolist(), strict=True)],
            lambda pairs: as_rows(pairs, cost.shape[2]).to(cost.device),
        )
    problems = matrices(cost, counts)
    # It would transpose a tall matrix itself.
    wide = [(own.T if len(own) > own.shape[1] else own).contiguous().numpy() for own in problems]

    def read(pairs):
        upright = [pair[::-1] if len(own) > own.shape[1] else pair for pair, own in zip(pairs, problems, strict=True)]
        return as_rows(upright, cost.shape[2])

    return Implementation(lambda: [solve(own) for own in wide], read)


def lap_assignment(cost, counts, transposed=False):
    """Which way round is faster depends on the costs."""
    solve = pytest.importorskip("lap").lapjv
    problems = [(own.T if transposed else own).contiguous().numpy() for own in matrices(cost, counts)]
    return Implementation(
        lambda: [solve(own, extend_cost=True, return_cost=False)[0 if transposed else 1] for own in problems],
        lambda results: as_rows([(rows, torch.arange(len(rows))) for rows in results], cost.shape[2]),
    )


def problems(batch, rows, columns, kind="uniform", ragged=True, **settings):
    label = f"{batch} of {rows:,} x {'up to ' * ragged}{columns:,}, {kind}"
    return Case(label, partial(costs, batch, rows, columns, kind, ragged), **settings)


def detr_inputs(batch, most_truths, queries=300, classes=80, layers=(), untrained=False):
    """An untrained network's queries score all classes nearly alike."""
    boxes, labels = truths(batch, most_truths, classes)
    shape = *layers, batch, queries
    logits = torch.randn(*shape, 1) + 0.1 * torch.randn(*shape, classes) if untrained else torch.randn(*shape, classes)
    predicted = torch.cat([torch.rand(*shape, 2), 0.05 + 0.45 * torch.rand(*shape, 2)], dim=-1)
    return logits - 3, predicted, box_convert(boxes, "xyxy", "cxcywh"), labels


def transformers_matcher(logits, predicted, boxes, labels, fmt, class_cost="focal", by_image=False):
    """RT-DETR's. It sets each query against the whole batch's truths, so one image at a time can be faster."""
    weights = {"matcher_class_cost": 2, "matcher_bbox_cost": 5, "matcher_giou_cost": 2}
    config = SimpleNamespace(**weights, use_focal_loss=class_cost == "focal", matcher_alpha=0.25, matcher_gamma=2.0)
    matcher = pytest.importorskip("transformers.loss.loss_rt_detr").RTDetrHungarianMatcher(config)
    targets = [{"boxes": own[ids >= 0], "class_labels": ids[ids >= 0]} for own, ids in zip(boxes, labels, strict=True)]
    parts = [slice(image, image + 1) for image in range(len(targets))] if by_image else [slice(None)]
    layers = zip(logits.view(-1, *logits.shape[-3:]), predicted.view(-1, *predicted.shape[-3:]), strict=True)
    calls = [
        ({"logits": own[part], "pred_boxes": where[part]}, targets[part]) for own, where in layers for part in parts
    ]
    return Implementation(
        lambda: [pair for call in calls for pair in matcher(*call)],
        lambda pairs: as_rows(pairs, labels.shape[1]).view(*logits.shape[:-2], -1).to(labels.device),
    )


def focal_costs(logits, predicted, boxes, labels):
    """`[B,G,Q]`, as RT-DETR's matcher has them."""
    scores = logits.mT.take_along_dim(labels.clamp(min=0)[..., None], 1).sigmoid()
    classes = 0.75 * scores**2 * (1 - scores + 1e-8).log() - 0.25 * (1 - scores) ** 2 * (scores + 1e-8).log()
    giou = generalized_box_iou(*(box_convert(own, "cxcywh", "xyxy") for own in (boxes, predicted)))
    return 2 * classes + 5 * (boxes[:, :, None] - predicted[:, None]).abs().sum(3) - 2 * giou


def compiled_matcher(logits, predicted, boxes, labels, fmt):
    """The costs of the whole batch as one graph, and then SciPy."""
    solve, counts = pytest.importorskip("scipy.optimize").linear_sum_assignment, (labels >= 0).sum(1).tolist()
    torch.compiler.reset()
    all_costs = compiled(focal_costs, logits, predicted, boxes, labels).call
    return Implementation(
        lambda: [solve(own[:count])[::-1] for own, count in zip(all_costs().numpy(), counts, strict=True)],
        lambda pairs: as_rows(pairs, labels.shape[1]),
    )


def up_to(batch, most, label="", inputs=None, **settings):
    generate = partial(detr_inputs, batch, most, **inputs or {})
    return Case(f"batch {batch}, up to {most:,} truths{label}", generate, **settings)


def assert_mostly_same(got, wanted, slack):
    """Rounding can decide between two matchings of nearly one cost."""
    assert_agree(got, wanted, max(slack, 0.002))


SLOW = {"too_slow": ("reference", "compiled reference")}
SOFTMAX = {"fmt": "cxcywh", "class_cost": "softmax"}
BENCHMARKS = [
    Benchmark(
        "linear_assignment",
        peers={"SciPy": scipy_assignment},
        cpu_peers={"lap": lap_assignment, "lap, transposed": partial(lap_assignment, transposed=True)},
        headline=[problems(16, 300, 200, goal=3), problems(16, 300, 200, "favourite rows", goal=3, **SLOW)],
        typical=problems(8, 300, 50),
        sweep=[
            problems(1, 10, 4, ragged=False),
            problems(1000, 20, 10),
            problems(16, 100, 400),
            problems(4, 8400, 100),
            problems(1, 1000, 1000, ragged=False),
            *(problems(4, 300, 100, kind, ties=True) for kind in ("rank one", "equal", "tied")),
        ],
        gpu_headline=[problems(208, 300, 100, ragged=False)],
        gpu_others=[problems(16, 300, 200, "favourite rows", **SLOW)],
    ),
    Benchmark(
        "match_queries",
        peers={
            "transformers": transformers_matcher,
            "transformers by image": partial(transformers_matcher, by_image=True),
        },
        cpu_peers={"compiled costs with SciPy": compiled_matcher},
        options={"fmt": "cxcywh"},
        check=assert_mostly_same,
        headline=[up_to(16, 16, goal=30), up_to(16, 200, goal=15)],
        typical=up_to(8, 16),
        sweep=[
            up_to(1, 1),
            up_to(16, 16, ", softmax", options=SOFTMAX),
            up_to(16, 16, ", 7 layers", {"layers": (7,)}),
            up_to(4, 200, ", untrained", {"untrained": True}),
            up_to(4, 100, ", 900 queries, 1,203 classes", {"queries": 900, "classes": 1203}),
            up_to(2, 5000),
        ],
        memory=[up_to(16, 200, most_bytes=20e6, warm_up=partial(detr_inputs, 2, 16))],
        gpu_headline=[up_to(16, 16, ", 7 layers", {"layers": (7,)}, goal=10, goal_peer="transformers")],
        gpu_others=[up_to(16, 200, ", 7 layers", {"layers": (7,)})],
    ),
]
