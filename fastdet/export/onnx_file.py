"""PyTorch's exporter traces the network and its detection operator."""

import json
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from fastdet import __version__
from fastdet.errors import FastdetError
from fastdet.files import atomic_write
from fastdet.models import Detector
from fastdet.prediction.postprocess import clip_to_image, detection_options
from fastdet.prediction.predictor import own_copy

if TYPE_CHECKING:
    import onnx

_OPSET = 18
_MAX_FILE_BYTES = 2**31 - 2**24  # protobuf's limit, less room for the graph


class _PixelsToBoxes(nn.Module):
    def __init__(self, model: Detector, options: dict[str, Any]) -> None:
        super().__init__()
        self.model, self.options = model, options

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        found = self.model.detect(self.model(images.permute(0, 3, 1, 2)), **self.options)
        return clip_to_image(found.boxes), found.scores, found.labels, found.counts


def export_onnx(
    model: nn.Module | str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    min_score: float = 0.01,
    iou_threshold: float = 0.45,
    max_detections: int | None = None,
) -> None:
    """Writes a detector, or that of a run folder or model file, as float32 ONNX with standard operators only.

    In: `images`, uint8 RGB `[B,H,W,3]` at the model's size, for any B. Out, as in `fastdet.ops.Detections`: `boxes`
    `[B,K,4]` (clipped, in 0..1), `scores` and `labels` `[B,K]`, and `counts` `[B]`, with K = `max_detections`, by
    default the model's. The metadata holds the model's `classes`, `min_score` and `pixel_range`, as JSON.
    """
    if Path(out).suffix.lower() != ".onnx":
        raise FastdetError(f"The exported file's name must end in .onnx, got {out}")
    if not (find_spec("onnx") and find_spec("onnxscript")):
        raise FastdetError("Export needs two more packages: run `pip install onnx onnxscript`")
    import onnx

    detector = own_copy(model).float().cpu()
    limit = detector.max_detections if max_detections is None else max_detections
    options = detection_options(min_score, iou_threshold, limit)
    if sum(weight.nbytes for weight in detector.parameters()) > _MAX_FILE_BYTES:
        raise FastdetError("The model's weights exceed the 2 GB that one ONNX file can hold")
    with atomic_write(out) as temporary:
        whole = _trace(detector, options)
        whole.graph.name = detector.architecture
        whole.producer_name, whole.producer_version = "fastdet", __version__
        facts = {
            "classes": detector.classes,
            "min_score": detector.min_score,
            "pixel_range": detector.pixel_format.range,
        }
        onnx.helper.set_model_props(whole, {key: json.dumps(value) for key, value in facts.items()})
        onnx.save_model(whole, temporary)


def _trace(detector: Detector, options: dict[str, Any]) -> "onnx.ModelProto":
    # With one image the tracer would take the batch size for a constant.
    images = torch.zeros(2, *reversed(detector.framing.size), 3, dtype=torch.uint8)
    try:
        with _quiet_exporter():
            program = torch.onnx.export(
                _PixelsToBoxes(detector, options).eval(),
                (images,),
                input_names=["images"],
                output_names=["boxes", "scores", "labels", "counts"],
                dynamic_shapes=({0: "batch"},),
                opset_version=_OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise FastdetError(f"PyTorch cannot export this model's backbone to ONNX: {cause}") from error
    assert program is not None
    network: onnx.ModelProto = program.model_proto
    for node in network.graph.node:
        del node.metadata_props[:]  # Stack traces, which would ship this machine's paths.
    return network


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """Hides the exporter's remarks on PyTorch's own internals, on which users cannot act."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            yield
    finally:
        logger.setLevel(level)
