"""Running an exported file in ONNX Runtime.

The graph is cut before its NMS, which fastdet's faster one replaces. So every option can differ from the export's.
"""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fastdet.errors import FastdetError, option_name
from fastdet.models.tensor_files import brief
from fastdet.ops import Detections
from fastdet.prediction.onnx_format import CANDIDATES, INPUT, nodes_behind, open_session, read_exported, require
from fastdet.prediction.selection import Selection
from fastdet.prediction.torch_engine import CPU_BATCH

if TYPE_CHECKING:
    import onnx


class OnnxEngine:
    """As `TorchEngine`, for a float32 or int8 file, on the CPU."""

    device, dtype = torch.device("cpu"), torch.float32

    def __init__(
        self, path: str | os.PathLike[str], device: str | torch.device, precision: str, batch_size: int | None
    ) -> None:
        require("Running an ONNX file", "onnx", "onnxruntime")
        if str(device) not in ("auto", "cpu"):
            raise FastdetError(f"ONNX files run on the CPU; for {option_name('device')} {device}, give the run instead")
        model, metadata = read_exported(path)
        if precision not in ("auto", metadata.precision):
            raise FastdetError(f"{path} is in {metadata.precision}, which {option_name('precision')} cannot change")
        self.batch_size = batch_size or CPU_BATCH
        self.classes, self.framing, self.pixel_format = metadata.classes, metadata.framing, metadata.pixel_format
        self.defaults = replace(metadata.selection, min_score=max(metadata.min_score, metadata.selection.min_score))
        self._path = path
        try:
            self._session = session_for(model, CANDIDATES)
        except Exception as error:  # its errors share no narrower base
            raise FastdetError(f"ONNX Runtime cannot load {path}: {brief(error)}") from error

    def detect(self, images: Tensor, selection: Selection) -> tuple[Detections, Tensor]:
        pixels = images.permute(0, 2, 3, 1).numpy()
        boxes, scores = map(torch.from_numpy, self._session.run(CANDIDATES, {INPUT: pixels}))
        if scores.shape[2] != len(self.classes):
            raise FastdetError(f"{self._path} names {len(self.classes)} classes, but scores {scores.shape[2]}")
        found = selection.detect(boxes, scores)
        return found, found.scores[:, 0] if found.counts.all() else selection.best_scores(scores)


def session_for(model: "onnx.ModelProto", outputs: Sequence[str]) -> Any:
    """An `InferenceSession` that computes these inner tensors and nothing later."""
    import onnx

    part = onnx.ModelProto(ir_version=model.ir_version, opset_import=model.opset_import)
    part.graph.node.extend(nodes_behind(model.graph, outputs))
    part.graph.input.extend(model.graph.input)
    part.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
    for field in ("initializer", "value_info"):
        getattr(part.graph, field).extend(getattr(model.graph, field))
    return open_session(part)
