"""Fast box operators for object detection in PyTorch, with SSD300 and YOLOv1 on top."""

from importlib import import_module
from pkgutil import iter_modules
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fastdet import ops as ops
    from fastdet.adapters import accelerate as accelerate
    from fastdet.adapters import restore as restore
    from fastdet.backends import available_backends as available_backends
    from fastdet.backends import use_backend as use_backend
    from fastdet.evaluation import evaluate as evaluate
    from fastdet.evaluation import score_detections as score_detections
    from fastdet.export import export_onnx as export_onnx
    from fastdet.models import SSD300 as SSD300
    from fastdet.models import MultiBoxLoss as MultiBoxLoss
    from fastdet.models import YoloLoss as YoloLoss
    from fastdet.models import YOLOv1 as YOLOv1
    from fastdet.prediction import load as load
    from fastdet.prediction import predict_files as predict_files
    from fastdet.training import train as train

__version__ = "0.2.0.dev0"

# Names load on first use, so that `fastdet --help` needs no torch and `fastdet.ops` no OpenCV.
_SUBMODULES = {module.name for module in iter_modules(__path__) if not module.name.startswith("_")}
_EXPORTS = {
    "accelerate": "fastdet.adapters",
    "restore": "fastdet.adapters",
    "MultiBoxLoss": "fastdet.models",
    "SSD300": "fastdet.models",
    "YOLOv1": "fastdet.models",
    "YoloLoss": "fastdet.models",
    "train": "fastdet.training",
    "evaluate": "fastdet.evaluation",
    "score_detections": "fastdet.evaluation",
    "load": "fastdet.prediction",
    "predict_files": "fastdet.prediction",
    "export_onnx": "fastdet.export",
    "available_backends": "fastdet.backends",
    "use_backend": "fastdet.backends",
}


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return import_module(f"fastdet.{name}")
    if name in _EXPORTS:
        return getattr(import_module(_EXPORTS[name]), name)
    raise AttributeError(f"module 'fastdet' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *_SUBMODULES, *_EXPORTS})
