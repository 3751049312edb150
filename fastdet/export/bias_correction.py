"""Bias correction (Nagel et al., 2019), which ONNX Runtime's quantiser lacks.

Rounding a layer's weights shifts each output channel by the rounding errors times the mean input. After a ReLU that
mean is far from 0, and the shift is most of what int8 loses. Adding it back to the bias costs nothing at run time.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fastdet.data.images.decoding import Pixels
from fastdet.prediction.onnx_engine import session_for
from fastdet.prediction.onnx_format import INPUT

if TYPE_CHECKING:
    import onnx


class BiasCorrection:
    """Measures the inputs of a float32 model's convolutions on some pictures, to correct its quantised forms."""

    def __init__(self, model: "onnx.ModelProto", pictures: Sequence[Pixels]) -> None:
        self._weights = {tensor.name: tensor for tensor in model.graph.initializer}
        convolutions = (node for node in model.graph.node if node.op_type == "Conv" and len(node.input) == 3)
        self._convolutions = {node.name: node for node in convolutions if self._weights.keys() >= set(node.input[1:])}
        names = sorted({node.input[0] for node in self._convolutions.values()})
        self._means: dict[str, NDArray[Any]] = {name: np.zeros(1) for name in names}
        if names:
            session = session_for(model, names)
            for picture in pictures:
                for name, features in zip(names, session.run(names, {INPUT: picture[None]}), strict=True):
                    self._means[name] = self._means[name] + _channel_sums(features)[0] / features[0, 0].size
        self._count = len(pictures)

    def apply(self, quantized: "onnx.ModelProto") -> None:
        from onnx.numpy_helper import from_array, to_array

        stored = {tensor.name: tensor for tensor in quantized.graph.initializer}
        sources = {node.output[0]: node.input for node in quantized.graph.node if node.op_type == "DequantizeLinear"}
        users = [name for node in quantized.graph.node for name in node.input]
        for node in quantized.graph.node:
            exact = self._convolutions.get(node.name)
            if exact is None or not sources.keys() >= set(node.input[1:]) or users.count(node.input[2]) > 1:
                continue
            (weight, weight_scale), (bias, bias_scale) = (
                [stored[name] for name in sources[input][:2]] for input in node.input[1:]
            )
            rounded = _channel_sums(to_array(weight)) * to_array(weight_scale).reshape(-1, 1)
            errors = _channel_sums(to_array(self._weights[exact.input[1]])) - rounded  # [outputs, a group's inputs]
            means = (self._means[exact.input[0]] / self._count).reshape(-1, errors.shape[1])  # [groups, the same]
            shift = (errors * means.repeat(len(errors) // len(means), axis=0)).sum(axis=1)
            corrected = to_array(bias) + np.round(shift / to_array(bias_scale))
            bias.CopyFrom(from_array(corrected.clip(-(2**31), 2**31 - 1).astype(np.int32), bias.name))


def _channel_sums(values: NDArray[Any]) -> NDArray[np.float64]:
    return np.asarray(values.reshape(*values.shape[:2], -1).sum(axis=2, dtype=np.float64))
