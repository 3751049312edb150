"""fastdet's operators as entrants, through their public calls, on whichever backend is in force when they run."""

from functools import partial
from importlib import import_module

import torch

from benchmarks.entrant import Entrant, with_backward
from fastdet import ops
from fastdet.ops.core.dispatch import OPERATORS
from fastdet.ops.yolo import reference

DIFFERENTIATED = {"multibox_loss": 2, "yolo_loss": 1}  # how many of the first arguments
DETECTORS = ("multiclass_nms", "ssd_detect", "yolo_detect")

# The operators whose reference compiles to one graph, with the defaults that `fastdet.ops` would fill in.
DENSE = {
    "box_iou": (),
    "encode_boxes": (0.1, 0.2),
    "decode_boxes": (0.1, 0.2),
    "yolo_targets": (2,),
    "yolo_loss": (5.0, 0.5),
}


def public(name, *arguments, **options):
    function = getattr(ops, name)
    if count := DIFFERENTIATED.get(name):
        constants = arguments[count:]
        return with_backward(lambda *outputs: function(*outputs, *constants, **options), *arguments[:count])
    call = partial(function, *arguments, **options)
    return Entrant(call, ops.Detections.to_dicts) if name in DETECTORS else Entrant(call)


def _yolo_loss_and_gradient(predictions, *others):
    terms = torch.stack(reference.yolo_loss(predictions, *others))
    return terms, reference.yolo_loss_backward(*torch.ones_like(terms), predictions, *others)


def compiled_reference(name, *arguments):
    """It has no argument checks, and its loss yields the gradient from the same graph, without autograd."""
    function = (
        _yolo_loss_and_gradient
        if name == "yolo_loss"
        else getattr(import_module(f"{OPERATORS[name].family}.reference"), name)
    )
    return Entrant(partial(torch.compile(function, fullgraph=True, dynamic=False), *arguments, *DENSE[name]))
