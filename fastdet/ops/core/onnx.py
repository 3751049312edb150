"""ONNX's NonMaxSuppression, for the functions that `torch.onnx.export` traces in place of a kernel."""

from typing import Any

import torch
from torch import Tensor

from fastdet.ops.core.tracing import quiet_tracer


class _TracedSuppression(torch.autograd.Function):
    """The same node for the older exporter, `dynamo=False`, which runs `forward` only for a shape."""

    @staticmethod
    def forward(ctx: Any, boxes: Tensor, *_: Tensor) -> Tensor:
        return boxes.new_zeros((0, 3), dtype=torch.int64)

    @staticmethod
    def symbolic(graph: Any, *inputs: Any) -> Any:
        return graph.op("NonMaxSuppression", *inputs)


def suppress(boxes: Tensor, scores: Tensor, iou_threshold: float, limit: int) -> tuple[Tensor, ...]:
    """The image, class and row of each survivor among `boxes [B,N,4]` with `scores [B,C,N]`, at most `limit` a class.

    A score of minus infinity takes no part. ONNX suppresses in float32 only.
    """
    boxes = boxes.float()
    # ONNX would put an inverted box's corners in order. Ours overlaps nothing, as an empty one does.
    boxes = torch.cat([boxes[..., :2], torch.maximum(boxes[..., :2], boxes[..., 2:])], dim=-1)
    settings = (limit, torch.int64), (iou_threshold, torch.float32), (-torch.inf, torch.float32)
    with quiet_tracer():
        constants = [torch.tensor([value], dtype=dtype, device=boxes.device) for value, dtype in settings]
    inputs = [boxes, scores.float(), *constants]
    if not torch.compiler.is_compiling():
        selected: Tensor = _TracedSuppression.apply(*inputs)
    else:
        # Only its being unknown matters. The exporter drops the nodes that compute it.
        unknown_length = scores.nonzero().shape[0]
        selected = torch.onnx.ops.symbolic("NonMaxSuppression", inputs, dtype=torch.int64, shape=(unknown_length, 3))
    return selected[:, 0], selected[:, 1], selected[:, 2]
