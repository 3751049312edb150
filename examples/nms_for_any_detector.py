"""`multiclass_nms` on a YOLO head's output as it comes: a whole batch in one call, with no copy and no loop.

Run: python examples/nms_for_any_detector.py
"""

import torch
from torch import Tensor

from fastdet import ops


def postprocess(raw: Tensor, validating: bool = False) -> list[dict[str, Tensor]]:
    """Ultralytics' detections from `raw [B, 4 + classes, N]`, which holds `cx, cy, w, h` and then class scores."""
    found = ops.multiclass_nms(
        raw[:, :4].mT,
        raw[:, 4:].mT,
        fmt="cxcywh",
        score_threshold=0.001 if validating else 0.25,
        best_class_only=not validating,
        max_candidates=30_000,
        iou_threshold=0.7,
        max_detections=300,
    )
    return found.to_dicts()


def pretend_outputs() -> Tensor:
    """Two images of 8,400 candidates. The first has 20 around each of two objects, the second nothing."""
    torch.manual_seed(0)
    raw = torch.cat([640 * torch.rand(2, 4, 8400), 0.1 * torch.rand(2, 80, 8400)], dim=1)
    for first, label, box in [(0, 16, [200.0, 300, 120, 180]), (20, 2, [480.0, 320, 240, 100])]:
        raw[0, :4, first : first + 20] = torch.tensor(box)[:, None] + 3 * torch.randn(4, 20)
        raw[0, 4 + label, first : first + 20] = 0.5 + 0.5 * torch.rand(20)
    return raw


def main() -> None:
    for index, found in enumerate(postprocess(pretend_outputs())):
        print(f"image {index}: labels {found['labels'].tolist()}, boxes {found['boxes'].round().tolist()}")


if __name__ == "__main__":
    main()
