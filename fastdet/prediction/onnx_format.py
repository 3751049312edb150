"""An exported file: the names of its tensors, and its metadata. Also how one is opened."""

import json
import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeGuard

import msgspec
import torch

from fastdet import __version__
from fastdet.errors import FastdetError
from fastdet.framing import Framing
from fastdet.models.detector import DEFAULT_MIN_SCORE
from fastdet.models.model_file import read_notes
from fastdet.models.tensor_files import brief
from fastdet.pixel_format import FULL_16_BITS, PixelFormat
from fastdet.prediction.selection import Selection

if TYPE_CHECKING:
    import onnx

INPUT = "images"
OUTPUTS = ("boxes", "scores", "labels", "counts")
CANDIDATES = ("all_boxes", "all_scores")  # inner tensors: those of `Detector.candidates`
PRODUCER = "fastdet"
FORMAT_VERSION = 2
OPSET = 18
_ONLY_FATAL_LOGS = 4  # errors arrive as exceptions too


@dataclass(frozen=True)
class Metadata:
    """Each field is stored as JSON under its own name."""

    classes: list[str]
    min_score: float  # the model's, which prediction uses
    pixel_range: tuple[int, int] | None
    fourth_band_is_alpha: bool
    framing: Framing
    selection: Selection  # what the graph's own NMS does
    precision: Literal["float32", "int8"] = "float32"
    notes: dict[str, Any] = field(default_factory=dict)  # how training chose its images and classes
    format_version: int = FORMAT_VERSION

    @property
    def pixel_format(self) -> PixelFormat:
        return PixelFormat(self.pixel_range, self.fourth_band_is_alpha)


def is_onnx(model: object) -> TypeGuard[str | os.PathLike[str]]:
    return isinstance(model, str | os.PathLike) and Path(model).suffix.lower() == ".onnx" and not Path(model).is_dir()


def missing(*packages: str) -> list[str]:
    return [name for name in packages if not find_spec(name)]


def require(job: str, *packages: str) -> None:
    """Call this before importing any of them."""
    if names := missing(*packages):
        raise FastdetError(f"{job} needs more packages: run `pip install {' '.join(names)}`")
    if "onnxruntime" in packages:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or it reports to Microsoft, from its import on


def open_session(model: "onnx.ModelProto") -> Any:
    """An `InferenceSession` on PyTorch's number of threads."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), _ONLY_FATAL_LOGS
    options.add_session_config_entry("session.force_spinning_stop", "1")  # decoding needs the cores in between
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def nodes_behind(graph: "onnx.GraphProto", tensors: Iterable[str]) -> list["onnx.NodeProto"]:
    """The nodes that these tensors are computed by, in the graph's order."""
    needed, nodes = set(tensors), []
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            nodes.append(node)
            needed.update(filter(None, node.input))
    return nodes[::-1]


def write_exported(model: "onnx.ModelProto", metadata: Metadata, path: Path) -> None:
    import onnx

    model.producer_name, model.producer_version = PRODUCER, __version__
    facts = {key: json.dumps(value, default=lambda number: number.item()) for key, value in asdict(metadata).items()}
    onnx.helper.set_model_props(model, facts)
    onnx.save_model(model, path, "protobuf")


def read_exported(path: str | os.PathLike[str]) -> tuple["onnx.ModelProto", Metadata]:
    """A file that fastdet exported. Any other raises `FastdetError`."""
    require("Reading an ONNX file", "onnx")
    import onnx
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

    try:
        model = onnx.load_model(path, "protobuf", load_external_data=False)
    except OSError as error:
        raise FastdetError(f"Cannot read {path}: {error.strerror}") from error
    except DecodeError as error:
        raise FastdetError(f"{path} is not an ONNX file, or it is cut short") from error
    if model.producer_name != PRODUCER:
        maker = f"by {model.producer_name[:40]!r}" if model.producer_name else "by another program"
        raise FastdetError(f"{path} was made {maker}. Only the ONNX files that `fastdet export` wrote can be used.")
    try:
        return model, _read_metadata(model)
    except (FastdetError, LookupError, TypeError, ValueError) as error:
        raise FastdetError(f"Cannot use {path} ({brief(error)}); export the model again") from error


def notes_of(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The notes from training, of a run folder, a model file or an exported file."""
    return read_exported(path)[1].notes if is_onnx(path) else read_notes(path)


def _read_metadata(model: "onnx.ModelProto") -> Metadata:
    graph = model.graph
    if set(CANDIDATES) - {name for node in graph.node for name in node.output}:
        raise ValueError("its graph was changed after the export")
    if any(weights.external_data for weights in graph.initializer):
        raise ValueError("its weights were moved to other files")
    known = Metadata.__dataclass_fields__
    facts = {entry.key: json.loads(entry.value) for entry in model.metadata_props if entry.key in known}
    if facts.get("format_version", 1) > FORMAT_VERSION:
        raise ValueError(f"it is from the newer fastdet {model.producer_version}")
    _, height, width, _ = (side.dim_value for side in graph.input[0].type.tensor_type.shape.dim)
    if "format_version" not in facts:
        facts |= _format_1_facts(graph) | {"framing": {"size": (width, height)}}
    metadata = msgspec.convert(facts, Metadata)
    if metadata.framing.size != (width, height):
        raise ValueError("its metadata gives another size than its input has")
    return metadata


def _format_1_facts(graph: "onnx.GraphProto") -> dict[str, Any]:
    """fastdet 0.1 stored only the classes. Its NMS has named constants, and its other rules never varied."""
    from onnx.numpy_helper import to_array

    names = {"score_threshold": "min_score", "iou_threshold": "iou_threshold", "limit": "max_detections"}
    selection = {names[own.name]: to_array(own).item() for own in graph.initializer if own.name in names}
    pixels = {"pixel_range": FULL_16_BITS, "fourth_band_is_alpha": True}
    return {"min_score": DEFAULT_MIN_SCORE, "selection": selection, **pixels}
