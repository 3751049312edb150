"""Make another library's detector use fastdet's operators.

Each host library has one adapter here, named after it, and imported only for that host's models.
"""

import sys
from importlib import import_module
from typing import Protocol, TypeVar, cast

from torch import nn

from fastdet.adapters.checks import UnsupportedModelError, known_interface

__all__ = ["UnsupportedModelError", "accelerate", "restore"]

HOSTS = ("torchvision", "transformers", "ultralytics")

Model = TypeVar("Model", bound=nn.Module)


class Adapter(Protocol):
    """What a host's module offers. Both functions may be called again and again."""

    def accelerate(self, model: nn.Module) -> list[str]:
        """Check everything, only then change the model, and name the parts that now run on fastdet."""

    def restore(self, model: nn.Module) -> None:
        """Put the host's own parts back."""


def accelerate(model: Model) -> Model:
    """Make a torchvision, Ultralytics or transformers detector use fastdet's operators.

    Its losses, gradients and detections stay the host's own, to rounding. Its `state_dict` and every other model are
    untouched. It is first tried against the host's own code on a small input, and one line on standard error then says
    what was replaced. Calling this again changes nothing.

    Args:
        model: torchvision's SSD, SSDLite, RetinaNet, FCOS, or Faster, Mask or Keypoint R-CNN; an Ultralytics `YOLO` for
            detection, or its `DetectionModel`; or transformers' DETR, Conditional or Deformable DETR, RT-DETR or
            D-FINE for object detection. It may be inside `DistributedDataParallel`, `DataParallel` or `torch.compile`.

    Returns:
        The same object, changed in place.

    Raises:
        UnsupportedModelError: If fastdet cannot give the results of this model, subclass, setting or release of the
            host. The model is then as it was.
    """
    detector = _unwrap(model)
    replaced = _adapter(detector).accelerate(detector)
    print(f"fastdet accelerates {type(detector).__name__}: {', '.join(replaced)}", file=sys.stderr)
    return model


def restore(model: Model) -> Model:
    """Undo `accelerate`, so that the detector runs on its host's own code again.

    Its weights and settings stay as they are now, and copies that were made meanwhile stay accelerated.

    Args:
        model: What `accelerate` takes. A detector that is not accelerated stays as it is.

    Returns:
        The same object, changed in place.

    Raises:
        UnsupportedModelError: If this is no model of torchvision, Ultralytics or transformers.
    """
    detector = _unwrap(model)
    _adapter(detector).restore(detector)
    return model


def _unwrap(model: nn.Module) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise UnsupportedModelError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrap(model.module)
    compiled = dict(model.named_children()).get("_orig_mod")
    return model if compiled is None else _unwrap(compiled)


def _host(model: nn.Module) -> str | None:
    packages = (cls.__module__.partition(".")[0] for cls in type(model).__mro__)
    return next((package for package in packages if package in HOSTS), None)


def _adapter(model: nn.Module) -> Adapter:
    if host := _host(model):
        with known_interface(host, "parts"):
            return cast(Adapter, import_module(f"{__name__}.{host}"))
    inner = next((name for name, module in model.named_modules() if _host(module)), None)
    hint = f". If model.{inner} is the detector, pass that" if inner else ""
    raise UnsupportedModelError(
        f"{type(model).__name__} is not a model of torchvision, Ultralytics or transformers{hint}"
    )
