"""Standard ONNX has no operator for rotated boxes."""

from typing import Any, NoReturn


def rotated_box_iou(*_: Any) -> NoReturn:
    raise NotImplementedError(
        "box_iou of rotated boxes does not export to ONNX: call it on the exported model's outputs"
    )


def rotated_nms(*_: Any) -> NoReturn:
    raise NotImplementedError("NMS of rotated boxes does not export to ONNX: call it on the exported model's outputs")
