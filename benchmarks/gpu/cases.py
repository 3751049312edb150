"""The jobs that are timed on a GPU. A goal is `goal_peer`'s wall time over ours; without one, the fastest peer's."""

from benchmarks import inputs
from benchmarks.cases import case

NO_REFERENCE = ("reference",)


def _suppression():
    for count, goal in ((1000, 2), (10_000, 3), (100_000, 10)):
        against = {"goal": goal, "goal_peer": "torchvision", "too_slow": NO_REFERENCE if count > 10_000 else ()}
        for layout in ("clustered", "sparse", "dense"):
            yield case("nms", f"{count:,} {layout}", count, layout, **against)
        yield case("batched_nms", f"{count:,} in 80 classes", count, 80, **against)


HEADLINE = [
    case("multibox_loss", "batch 32, 20 classes", 32, 20, goal=30, goal_peer="torchvision"),
    case("ssd_detect", "batch 32, 20 classes", 32, 20, goal=100, goal_peer="torchvision"),
    case("match_priors", "batch 32, up to 8 truths", 32, 8, goal=50, goal_peer="torchvision"),
    case("match_priors", "batch 32, up to 40 truths", 32, 40, goal=50, goal_peer="torchvision"),
    case("mine_hard_negatives", "batch 32", 32, goal=5),
    *_suppression(),
    case("box_iou", "20,000 x 20,000", 20_000, 20_000),
    case("encode_boxes", "batch 4,096", 4096),
    case("decode_boxes", "batch 4,096", 4096),
    *(
        case(name, "batch 64", 64, goal=10, goal_peer="reference")
        for name in ("yolo_targets", "yolo_loss", "yolo_detect")
    ),
]

OTHERS = [
    case("multibox_loss", "batch 1, 20 classes", 1, 20),
    case("multibox_loss", "batch 32, 80 classes", 32, 80),
    case("multibox_loss", "batch 4, 1,203 classes", 4, 1203),
    case("ssd_detect", "batch 1, 20 classes", 1, 20),
    case("ssd_detect", "batch 32, 80 classes", 32, 80),
    case("ssd_detect", "batch 32, untrained", 32, 20, trained=False),
    case("ssd_detect", "8 real crowded images", generate=inputs.real_ssd_heads),
    case("multiclass_nms", "8 x 8,400 x 80", 8, 8400, 80),
    case("multiclass_nms", "2 x 20,000 x 4, identical", 2, 20_000, 4, 80_000, "identical", options={}),
    case("match_priors", "batch 8, up to 400 truths", 8, 400, ties=True),
    case("mine_hard_negatives", "batch 8, 87,320 priors", 8, prior_count=87_320),
    case("nms", "100 boxes", 100, "sparse"),
    case("nms", "1,000,000 sparse", 1_000_000, "sparse", too_slow=("torchvision", "reference")),
    *(
        case("nms", f"30,000 {layout}", 30_000, layout, too_slow=NO_REFERENCE)
        for layout in ("few objects", "identical", "mixed sizes", "giant among tiny", "thin strips")
    ),
    case("box_iou", "8,732 x 16", 8732, 16),
    case("box_iou", "10,001 x 10,001", 10_001, 10_001),
    case("box_iou", "4,000,000 x 16", 4_000_000, 16),
    case("encode_boxes", "batch 32", 32),
    case("decode_boxes", "batch 32", 32),
]
