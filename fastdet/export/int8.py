"""Static int8 quantisation with ONNX Runtime's tools, checked on validation images."""

import os
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Self

import numpy as np

from fastdet.data import Record, Split, View, read_image
from fastdet.data.images.decoding import Pixels
from fastdet.errors import FastdetError
from fastdet.evaluation import Scores, score_detections
from fastdet.evaluation.runs import as_learnt, choose_split, predict_split, read_as_in_training
from fastdet.export.bias_correction import BiasCorrection
from fastdet.framing import Framing, Window
from fastdet.prediction import Predictor
from fastdet.prediction.onnx_format import INPUT, Metadata, nodes_behind, write_exported
from fastdet.wording import counted

if TYPE_CHECKING:
    import onnx

MIN_INPUTS, _MAX_INPUTS = 16, 64  # to calibrate on
_ALLOWED_LOSS = 0.01  # of AP
_SOUGHT_LOSS = 0.007  # which leaves room for other images to lose a little more
# The first layers lose the most, as their channels' ranges differ widely. Each trial leaves more of them in float32.
_FLOAT_LAYERS = (0, 3, 8, 20)
_LAYERS = ("Conv", "Gemm", "MatMul")
_BETWEEN_LAYERS = ("Add", "Clip", "MaxPool", "Relu", "Resize")


@dataclass(frozen=True)
class Int8Report:
    """What quantising cost on the validation images."""

    before: Scores
    after: Scores
    inputs: int  # the images or tiles that calibrated it
    float_layers: int  # how many of the first were left in float32

    def __str__(self) -> str:
        kept = f", leaving the first {self.float_layers} layers in float32" if self.float_layers else ""
        lines = [f"Calibrated on {self.inputs} training images or tiles{kept}. On the validation images:"]
        for name, scores in (("float32", self.before), ("int8", self.after)):
            lines.append(f"  {name:7}  AP {scores.ap:.3f}  AP50 {scores.ap50:.3f}")
        if self.before.ap - self.after.ap > _ALLOWED_LOSS:
            lines.append(f"This model loses more than {_ALLOWED_LOSS} AP in int8; float32 may suit it better.")
        return "\n".join(lines)


@dataclass(frozen=True)
class Calibration:
    """Inputs as prediction would make them of training images, and the images to score."""

    pictures: list[Pixels]
    validation: Split

    @classmethod
    def of(cls, data: str | os.PathLike[str], format: str | None, metadata: Metadata) -> Self:
        dataset = read_as_in_training(data, format, metadata.notes, metadata.classes)
        training = dataset.for_training()[0].without_classes(metadata.notes.get("background_classes", []))
        pictures = _choose_pictures(training, metadata)
        if len(pictures) < MIN_INPUTS:
            unit = "tile" if metadata.framing.tile else "image"
            raise FastdetError(
                f"Calibrating needs at least {MIN_INPUTS} training {unit}s with objects, and {data} has "
                f"{counted(len(pictures), unit)}"
            )
        validation = choose_split(dataset, "val", metadata.notes.get("held_out", []))
        validation = as_learnt(validation, metadata.notes, metadata.classes)
        if validation.ignore.all():
            raise FastdetError(f"The validation images of {data} have no objects to score")
        for index in np.flatnonzero(validation.widths == 0).tolist():
            read_image(validation.paths[index])  # raises now, and not after the export
        return cls(pictures, validation)


def _choose_pictures(images: Split, metadata: Metadata) -> list[Pixels]:
    """Only those with objects: they excite the network most, and its ranges must hold them."""
    random = np.random.default_rng(0)
    usable = np.flatnonzero((np.diff(images.offsets) > 0) & (images.widths > 0))
    chosen = random.permutation(usable)[:_MAX_INPUTS].tolist()
    pictures: list[Pixels] = []
    for done, index in enumerate(chosen):
        record = images[index]
        pixels = read_image(record.path, metadata.pixel_format)
        windows = _windows_with_objects(record, metadata.framing)
        share = (_MAX_INPUTS - len(pictures)) // (len(chosen) - done)
        for window in random.permutation(len(windows))[:share]:
            pictures.append(View(windows[window]).picture(pixels, metadata.framing.size))
    return pictures


def _windows_with_objects(record: Record, framing: Framing) -> list[Window]:
    centres = (record.boxes[:, :2] + record.boxes[:, 2:]) / 2
    windows = (tile.window for tile in framing.tiles(record.width, record.height))
    return [window for window in windows if ((centres >= window[:2]) & (centres <= window[2:])).all(axis=1).any()]


def quantize(
    model: "onnx.ModelProto", metadata: Metadata, calibration: Calibration, folder: Path
) -> tuple["onnx.ModelProto", Int8Report]:
    """The most thorough quantisation that keeps the AP, or else the one that comes nearest. `folder` is scratch."""
    import onnx

    def score(candidate: "onnx.ModelProto") -> Scores:
        write_exported(candidate, metadata, folder / "scored.onnx")
        predictor = Predictor(folder / "scored.onnx", min_score=0.01, classes=metadata.classes)
        truths = calibration.validation
        return score_detections(predict_split(predictor, truths, make_room=True), truths)

    before = score(model)
    _spread_normalization(model.graph, metadata.framing.size[0])
    # The exporter has optimised the graph already. Without this mark the quantiser advises doing so.
    onnx.helper.set_model_props(model, {"onnx.quant.pre_process": "onnxruntime.quant"})
    onnx.save_model(model, folder / "float32.onnx")
    layers, correction = _layers(model.graph), BiasCorrection(model, calibration.pictures[:MIN_INPUTS])
    best: tuple[onnx.ModelProto, Int8Report] | None = None
    for float_layers in (count for count in _FLOAT_LAYERS if count <= len(layers) // 2):
        nodes = _nodes_to_quantize(model.graph, layers[float_layers:])
        trial = _quantize_nodes(folder / "float32.onnx", nodes, calibration.pictures)
        correction.apply(trial)
        report = Int8Report(before, score(trial), len(calibration.pictures), float_layers)
        if best is None or report.after.ap > best[1].after.ap:
            best = trial, report
        if before.ap - report.after.ap <= _SOUGHT_LOSS:
            break
    assert best is not None
    return best


def _layers(graph: "onnx.GraphProto") -> list["onnx.NodeProto"]:
    """The convolutions and linear layers, in order."""
    weights = {tensor.name for tensor in graph.initializer}
    return [node for node in graph.node if node.op_type in _LAYERS and node.input[1] in weights]


def _spread_normalization(graph: "onnx.GraphProto", width: int) -> None:
    """Repeats its constants along a row. int8 runs channels-last, where a broadcast of three would not vectorise."""
    from onnx.numpy_helper import from_array, to_array

    used = {name for node in nodes_behind(graph, _layers(graph)[0].input[:1]) for name in node.input}
    for tensor in graph.initializer:
        if tensor.name in used and tensor.dims == [3, 1, 1]:
            tensor.CopyFrom(from_array(to_array(tensor).repeat(width, axis=2), tensor.name))
            for stale in [shape for shape in graph.value_info if shape.name == tensor.name]:
                graph.value_info.remove(stale)


def _nodes_to_quantize(graph: "onnx.GraphProto", layers: list["onnx.NodeProto"]) -> list[str]:
    """The layers, and what lies between them and has only int8 inputs. Decoding and NMS stay in float32."""
    names = {layer.name for layer in layers}
    in_int8 = {tensor for layer in layers for tensor in (layer.input[0], layer.output[0])}
    for node in nodes_behind(graph, (layer.output[0] for layer in layers)):
        if node.op_type in _BETWEEN_LAYERS and in_int8.issuperset(node.input[: 2 if node.op_type == "Add" else 1]):
            names.add(node.name)
            in_int8.add(node.output[0])
    return sorted(names)


def _quantize_nodes(source: Path, nodes: list[str], pictures: list[Pixels]) -> "onnx.ModelProto":
    import onnx
    from onnxruntime import quantization

    inputs = ({INPUT: picture[None]} for picture in pictures)
    target = source.with_name("int8.onnx")
    quantization.quantize_static(
        source,
        target,
        SimpleNamespace(get_next=lambda: next(inputs, None)),
        quant_format=quantization.QuantFormat.QDQ,
        op_types_to_quantize=[*_LAYERS, *_BETWEEN_LAYERS],
        nodes_to_quantize=nodes,
        activation_type=quantization.QuantType.QUInt8,
        weight_type=quantization.QuantType.QInt8,
        per_channel=True,
        reduce_range=True,  # Without VNNI, x86 sums pairs of products in 16 bits, which 8-bit weights overflow.
        extra_options={"CalibMovingAverage": True},  # the mean of each image's range, so that outliers do not widen it
    )
    model = onnx.load_model(target)
    standard = [opset for opset in model.opset_import if not opset.domain]
    del model.opset_import[:]
    model.opset_import.extend(standard)
    return model
