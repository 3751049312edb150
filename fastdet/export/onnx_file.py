"""PyTorch's exporter traces the network and its detection operator."""

import logging
import os
import tempfile
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from fastdet.errors import FastdetError, option_name
from fastdet.export.int8 import Calibration, Int8Report, quantize
from fastdet.files import atomic_write
from fastdet.framing import SizeLike
from fastdet.models import Detector
from fastdet.models.model_file import read_notes
from fastdet.prediction.onnx_format import CANDIDATES, INPUT, OPSET, OUTPUTS, Metadata, is_onnx, require, write_exported
from fastdet.prediction.postprocess import clip_to_image
from fastdet.prediction.selection import Selection, labels_of
from fastdet.prediction.torch_engine import own_copy

if TYPE_CHECKING:
    import onnx

_MAX_FILE_BYTES = 2**31 - 2**24  # protobuf's limit, less room for the graph
_NOTES_FOR_EVAL = ("seed", "train_split", "format", "held_out", "background_classes")


class _PixelsToBoxes(nn.Module):
    def __init__(self, model: Detector, selection: Selection) -> None:
        super().__init__()
        self.model, self.selection = model, selection

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        candidates = self.model.candidates(self.model(images.permute(0, 3, 1, 2)))
        found = self.selection.detect(*candidates)
        return clip_to_image(found.boxes), found.scores, found.labels, found.counts, *candidates


def export_onnx(
    model: nn.Module | str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    min_score: float = 0.01,
    iou_threshold: float | None = None,
    max_detections: int | None = None,
    classes: str | Iterable[str] | None = None,
    class_agnostic: bool | None = None,
    tile: SizeLike | None = None,
    tile_overlap: float | None = None,
    int8: bool = False,
    data: str | os.PathLike[str] | None = None,
    format: str | None = None,
) -> Int8Report | None:
    """Writes a detector, or that of a run folder or model file, as ONNX with standard operators only.

    In: `images`, uint8 RGB `[B,H,W,3]` at the model's size, for any B. Out, as in `fastdet.ops.Detections`: `boxes`
    `[B,K,4]` (clipped, in 0..1), `scores` and `labels` `[B,K]`, and `counts` `[B]`, with K = `max_detections`, by
    default the model's. The options from `iou_threshold` to `tile_overlap` are those of `Predictor`. The graph sees
    one input at a time, so the tiles are only noted in the metadata, and K counts per tile.

    Args:
        model: a detector, a run folder or a model file.
        out: the file to write, whose name must end in `.onnx`.
        min_score: the graph gives only detections that score above it.
        int8: quantise the network, which otherwise stays in float32.
        data: for `int8`, a data set. Its training images calibrate, and its validation images are scored.
        format: as in `read_dataset`.

    Returns:
        With `int8`, the AP before and after.

    Raises:
        FastdetError: before the export, if a package is missing, or `data` has under 16 training images or tiles
            with objects.
    """
    if Path(out).suffix.lower() != ".onnx":
        raise FastdetError(f"The exported file's name must end in .onnx, got {out}")
    if is_onnx(model):
        raise FastdetError(f"{model} is exported already; give the run or model file that it was made from")
    if int8 and data is None:
        raise FastdetError(f"{option_name('int8')} needs {option_name('data')}, a data set to calibrate on")
    if not int8 and data is not None:
        raise FastdetError(f"{option_name('data')} is only for {option_name('int8')}")
    require("Export", "onnx", "onnxscript", *["onnxruntime"] * int8)

    detector = own_copy(model).float().cpu()
    if sum(weight.nbytes for weight in detector.parameters()) > _MAX_FILE_BYTES:
        raise FastdetError("The model's weights exceed the 2 GB that one ONNX file can hold")
    limit = detector.max_detections if max_detections is None else max_detections
    iou_threshold = detector.iou_threshold if iou_threshold is None else iou_threshold
    labels = None if classes is None else labels_of(classes, detector.classes)
    notes = {} if isinstance(model, nn.Module) else read_notes(model)
    metadata = Metadata(
        classes=list(map(str, detector.classes)),
        min_score=detector.min_score,
        pixel_range=detector.pixel_format.range,
        fourth_band_is_alpha=detector.pixel_format.fourth_band_is_alpha,
        framing=detector.framing.with_tiles(tile, tile_overlap),
        selection=Selection(min_score, iou_threshold, limit, labels, bool(class_agnostic)),
        notes={key: notes[key] for key in _NOTES_FOR_EVAL if key in notes},
    )
    with atomic_write(out) as temporary:
        calibration = None if data is None else Calibration.of(data, format, metadata)
        exported, report = _trace(detector, metadata.selection), None
        if calibration is not None:
            with tempfile.TemporaryDirectory(prefix="fastdet-") as folder:
                exported, report = quantize(exported, metadata, calibration, Path(folder))
            metadata = replace(metadata, precision="int8")
        write_exported(exported, metadata, temporary)
    return report


def _trace(detector: Detector, selection: Selection) -> "onnx.ModelProto":
    # With one image the tracer would take the batch size for a constant.
    images = torch.zeros(2, *reversed(detector.framing.size), 3, dtype=torch.uint8)
    try:
        with _quiet_exporter():
            program = torch.onnx.export(
                _PixelsToBoxes(detector, selection).eval(),
                (images,),
                input_names=[INPUT],
                output_names=[*OUTPUTS, *CANDIDATES],
                dynamic_shapes=({0: "batch"},),
                opset_version=OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise FastdetError(f"PyTorch cannot export this model's backbone to ONNX: {cause}") from error
    assert program is not None
    network: onnx.ModelProto = program.model_proto
    network.graph.name = detector.architecture
    del network.graph.output[len(OUTPUTS) :]  # The candidates were outputs only to get their names.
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
