"""What the families' peers share. Those beyond torchvision come with the `bench` extra."""

import os
import sys

import numpy as np
import pytest
import torch
import torchvision
from torchvision.models.detection._utils import BoxCoder

from benchmarks.implementation import Implementation

# ONNX Runtime and OpenVINO report to their makers by default, from the moment that they are imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None
# Ultralytics would go online, and would hold the processes that are started after its import to one thread.
os.environ["YOLO_OFFLINE"] = "true"
os.environ.setdefault("OMP_NUM_THREADS", str(torch.get_num_threads()))

CODER = BoxCoder(weights=(10.0, 10.0, 5.0, 5.0))


def prior_corners(priors):
    return torchvision.ops.box_convert(priors, "cxcywh", "xyxy")


def openvino_model(build, arrays, read):
    """Compile `build(opset, *parameters)`, which returns outputs, and bind the arrays to it without a copy."""
    openvino = pytest.importorskip("openvino")
    parameters = [openvino.opset13.parameter(array.shape, np.float32) for array in arrays]
    model = openvino.Model(build(openvino.opset13, *parameters), parameters)
    settings = {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "INFERENCE_PRECISION_HINT": "f32"}
    request = openvino.Core().compile_model(model, "CPU", settings).create_infer_request()
    for index, array in enumerate(arrays):
        request.set_input_tensor(index, openvino.Tensor(array, shared_memory=True))
    return Implementation(
        lambda: request.infer(share_outputs=True),
        lambda outputs, alive=arrays: read(*[output.copy() for output in outputs.to_tuple()]),
    )
