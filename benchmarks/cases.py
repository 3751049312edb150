"""The jobs that are timed: the headline table, and a wide sweep against torchvision."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from benchmarks import inputs
from benchmarks.fastdet_entrants import DETECTORS


@dataclass(frozen=True, eq=False)
class Case:
    operator: str
    label: str
    generate: Callable[[], tuple]
    goal: float | None = None  # the fastest peer's time over ours
    goal_peer: str | None = None  # if the goal is set against one peer only
    too_slow: tuple[str, ...] = ()  # entrants that would take many seconds a call
    ties: bool = False  # peers choose differently among ties, so only the reference can confirm the result
    dtype: torch.dtype = torch.float32
    permuted: bool = False
    threads: int | None = None
    options: dict = field(default_factory=dict)

    @property
    def name(self):
        return f"{self.operator}: {self.label}"

    def arguments(self):
        """Priors stay in float32 beside halves, as in a model."""

        def convert(value):
            if not isinstance(value, torch.Tensor) or not value.is_floating_point():
                return value
            if self.dtype.itemsize > 2 or value is not inputs.priors():
                value = value.to(self.dtype)
            return value.mT.contiguous().mT if self.permuted and value.dim() > 1 else value

        return tuple(map(convert, self.generate()))


def case(operator, label, *sizes, generate=None, **settings):
    fields = {name: settings.pop(name) for name in list(settings) if name in Case.__dataclass_fields__}
    options = {"top_k": 200} if operator in DETECTORS else {}
    return Case(
        operator,
        label,
        generate or partial(getattr(inputs, operator), *sizes, **settings),
        **{"options": options} | fields,
    )


QUADRATIC = ("torchvision", "reference", "ONNX Runtime", "OpenVINO", "powerboxes")

HEADLINE = [
    case("nms", "100 boxes", 100, "sparse", goal=3, goal_peer="torchvision"),
    case("nms", "1,000 clustered", 1000, goal=2.5),
    case("nms", "10,000 clustered", 10_000, goal=6),
    case("nms", "10,000 sparse", 10_000, "sparse", goal=8),
    case("nms", "100,000 sparse", 100_000, "sparse", goal=15, too_slow=QUADRATIC),
    case("batched_nms", "5,000 in 80 classes", 5000, 80, goal=10),
    case("box_iou", "8,732 x 16", 8732, 16, goal=3),
    case("box_iou", "2,000 x 2,000", 2000, 2000, goal=5),
    case("match_priors", "batch 32, up to 8 truths", 32, 8, goal=30),
    case("match_priors", "batch 32, up to 40 truths", 32, 40, goal=30),
    case("mine_hard_negatives", "batch 32", 32, goal=8),
    case("encode_boxes", "batch 32", 32, goal=8),
    case("decode_boxes", "batch 32", 32, goal=8),
    case("multibox_loss", "batch 32, 20 classes", 32, 20, goal=12),
    case("multibox_loss", "batch 32, 80 classes", 32, 80, goal=5),
    case("ssd_detect", "batch 32, 20 classes", 32, 20, goal=10),
    case("ssd_detect", "batch 32, 80 classes", 32, 80, goal=10),
    case("ssd_detect", "batch 1, 20 classes", 1, 20, goal=8),
    case("ssd_detect", "batch 32, untrained", 32, 20, trained=False, goal=5),
    case("ssd_detect", "8 real crowded images", generate=inputs.real_ssd_heads, goal=6),
    case("multiclass_nms", "8 x 8,400 x 80", 8, 8400, 80, goal=3),
    case("yolo_targets", "batch 64", 64, goal=8),
    case("yolo_loss", "batch 64", 64, goal=8),
    case("yolo_detect", "batch 64", 64, goal=8),
]


def _sizes():
    for count in (1, 10, 100, 1000, 10_000):
        yield case("nms", f"{count:,} boxes", count)
    yield case("nms", "100,000 on 20 objects", 100_000, "few objects")
    yield case("nms", "1,000,000 sparse", 1_000_000, "sparse", too_slow=QUADRATIC)
    for count, classes in ((1, 1), (100, 80), (5000, 1), (5000, 1203), (50_000, 80)):
        yield case("batched_nms", f"{count:,} in {classes:,} classes", count, classes)
    for rows, columns in ((1, 1), (8732, 1), (1, 8732), (16, 8732), (8732, 17), (87_320, 16), (6000, 6000)):
        yield case("box_iou", f"{rows:,} x {columns:,}", rows, columns)
    for batch, priors in ((1, 1), (1, 100), (1, 8732), (128, 8732), (32, 87_320)):
        label = f"batch {batch}, {priors:,} priors"
        for operator in ("encode_boxes", "decode_boxes", "mine_hard_negatives"):
            yield case(operator, label, batch, prior_count=priors)
        # With so few priors, truths compete for them, and torchvision settles that differently.
        yield case("match_priors", label, batch, 8, prior_count=priors, ties=priors < 1000)
        yield case("multibox_loss", label, batch, 20, prior_count=priors, ties=priors < 1000)
        yield case("ssd_detect", label, batch, 20, prior_count=priors)
    for most in (1, 400):
        yield case("match_priors", f"batch 8, up to {most} truths", 8, most, ties=most > 100)
    for classes in (1, 3, 80, 1203):
        yield case("multibox_loss", f"batch 2, {classes:,} classes", 2, classes)
        yield case("ssd_detect", f"batch 2, {classes:,} classes", 2, classes)
        yield case("multiclass_nms", f"2 x 8,400 x {classes:,}", 2, 8400, classes, options={})
    for batch, rows in ((1, 1), (1, 8400), (128, 1000), (4, 84_000)):
        yield case("multiclass_nms", f"{batch} x {rows:,} x 80", batch, rows, 80)
    for operator in ("yolo_targets", "yolo_loss", "yolo_detect"):
        for batch, classes, size in ((1, 1, 1), (128, 20, 7), (8, 1203, 7), (16, 20, 28)):
            yield case(operator, f"batch {batch}, {classes:,} classes, grid {size}", batch, classes, size)


def _hostile():
    for layout in inputs.LAYOUTS:
        yield case("nms", f"5,000 {layout}", 5000, layout)
        yield case("multiclass_nms", f"2 x 5,000 x 4, {layout}", 2, 5000, 4, 5000, layout, options={})
    for layout in ("thin strips", "mixed sizes", "dense"):
        yield case("nms", f"100,000 {layout}", 100_000, layout, too_slow=QUADRATIC)
    for threshold in (0.0, 0.1, 0.9):
        for layout in ("dense", "giant among tiny"):
            yield case("nms", f"5,000 {layout}, threshold {threshold}", 5000, layout, threshold)
    yield case("nms", "5,000 of equal score", 5000, equal_scores=True, ties=True)
    yield case("multiclass_nms", "equal scores", 2, 2000, 20, 40_000, equal_scores=True, ties=True, options={})
    yield case("match_priors", "100 identical truths", 8, 100, identical=True, ties=True)
    yield case("mine_hard_negatives", "equal losses", 32, equal_losses=True, ties=True)
    yield case("mine_hard_negatives", "a fifth positive", 32, positive_share=0.2)
    yield case("ssd_detect", "batch 2, 80 classes, untrained", 2, 80, trained=False)
    yield case("ssd_detect", "8 real crowded images", generate=inputs.real_ssd_heads)


def _forms():
    typical = [
        case("nms", "3,000", 3000),
        case("batched_nms", "5,000", 5000, 80),
        case("box_iou", "1,000 x 1,000", 1000, 1000),
        case("match_priors", "batch 8", 8, 8),
        case("multibox_loss", "batch 8", 8, 20),
        case("ssd_detect", "batch 8", 8, 20),
        case("multiclass_nms", "2 x 8,400 x 80", 2, 8400, 80),
        *(case(name, "batch 8", 8) for name in ("mine_hard_negatives", "encode_boxes", "decode_boxes")),
        *(case(name, "batch 16", 16) for name in ("yolo_targets", "yolo_loss", "yolo_detect")),
    ]
    forms = {
        "float64": {"dtype": torch.float64},
        "bfloat16": {"dtype": torch.bfloat16, "ties": True},
        "permuted": {"permuted": True},
        "1 thread": {"threads": 1},
    }
    for base in typical:
        for label, changes in forms.items():
            yield replace(base, label=f"{base.label}, {label}", **changes)


SWEEP = [*_sizes(), *_hostile(), *_forms()]
