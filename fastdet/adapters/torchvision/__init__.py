"""torchvision's detectors.

A module is accelerated by giving it a subclass of its own class. That adds no state, so it survives copying and
pickling, and every setting is read from the model when it is needed.
"""

from torch import nn
from torchvision.models import detection
from torchvision.models.detection.generalized_rcnn import GeneralizedRCNN

from fastdet.adapters.checks import UnsupportedModelError, known_interface
from fastdet.adapters.torchvision.fcos import FCOS, FCOSHead
from fastdet.adapters.torchvision.overriding import Accelerated
from fastdet.adapters.torchvision.rcnn import RegionProposalNetwork, RoIHeads
from fastdet.adapters.torchvision.retinanet import RetinaNet
from fastdet.adapters.torchvision.ssd import SSD
from fastdet.adapters.torchvision.trial import compare_with_host

_RCNN_PARTS: dict[str, type[Accelerated]] = {"rpn": RegionProposalNetwork, "roi_heads": RoIHeads}

# For each kind of detector, the paths of the modules that get a new class.
_PARTS: dict[type, dict[str, type[Accelerated]]] = {
    detection.ssd.SSD: {"": SSD},
    detection.RetinaNet: {"": RetinaNet},
    detection.FCOS: {"": FCOS, "head": FCOSHead},
    detection.FasterRCNN: _RCNN_PARTS,
    detection.MaskRCNN: _RCNN_PARTS,
    detection.KeypointRCNN: _RCNN_PARTS,
    GeneralizedRCNN: _RCNN_PARTS,
}


def accelerate(model: nn.Module) -> list[str]:
    kind = _host_class(model)
    if kind not in _PARTS:
        raise UnsupportedModelError(
            f"{kind.__name__} is not one of torchvision's own SSD, RetinaNet, FCOS and R-CNN classes. "
            "A subclass may compute something else, so fastdet leaves it alone"
        )
    parts = _PARTS[kind]
    for path, accelerated in parts.items():
        module = model.get_submodule(path)
        if _host_class(module) is not accelerated.host:
            raise UnsupportedModelError(
                f"fastdet can replace torchvision's {accelerated.__name__}, but {path} is a {type(module).__name__}"
            )
        accelerated.require_replaceable(module)
    with known_interface("torchvision", "parts"):
        compare_with_host(kind, parts)
    for path, accelerated in parts.items():
        model.get_submodule(path).__class__ = accelerated
    return [work for accelerated in parts.values() for work in accelerated.work]


def restore(model: nn.Module) -> None:
    for module in model.modules():
        module.__class__ = _host_class(module)


def _host_class(module: nn.Module) -> type[nn.Module]:
    host: type[nn.Module] = vars(type(module))["host"] if Accelerated in type(module).__bases__ else type(module)
    return host
