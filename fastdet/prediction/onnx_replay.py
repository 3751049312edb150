"""Replaying a recording in ONNX Runtime.

PyTorch looks up oneDNN's kernel anew for each convolution, which for one image takes a third of a small network's
time. ONNX Runtime plans the whole pass once. PyTorch's exporter would take seconds at each load, so the few calls that
convolutional networks make are translated here.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from fastdet.prediction.onnx_format import INPUT, OPSET, open_session, require
from fastdet.prediction.recording import NotRecordable, Recording, Step, Value, convolution_arguments, leaves, pair

_ACTIVATIONS = {"relu": "Relu", "sigmoid": "Sigmoid", "hardswish": "HardSwish"}
_VIEWS = {"contiguous", "flatten", "permute", "split", "to", "unflatten"}
_IR_VERSION = 9


class OnnxReplay:
    """As `Replay`, for a float32 network of uint8 images.

    Raises:
        NotRecordable: if a call has no translation, or ONNX Runtime refuses the graph.
    """

    def __init__(self, recording: Recording) -> None:
        require("Replaying in ONNX Runtime", "onnx", "onnxruntime")
        self._result, self._outputs = recording.result, leaves(recording.result, Value)
        try:
            self._session = open_session(_Graph(recording).model)
        except Exception as error:  # The user did not ask for it, so an old or broken install must not stop them.
            raise NotRecordable(str(error)) from error

    def __call__(self, images: Tensor) -> Any:
        arrays = self._session.run(None, {INPUT: images.permute(0, 2, 3, 1).numpy()})
        tensors = dict(zip(self._outputs, map(torch.from_numpy, arrays), strict=True))
        return map_aggregate(self._result, tensors.__getitem__)


class _Graph:
    def __init__(self, recording: Recording) -> None:
        import onnx

        _check(recording)
        self.model = onnx.ModelProto(ir_version=_IR_VERSION, opset_import=[onnx.helper.make_opsetid("", OPSET)])
        graph, shape = self.model.graph, [recording.input.shape[axis] for axis in (0, 2, 3, 1)]
        graph.input.append(onnx.helper.make_tensor_value_info(INPUT, onnx.TensorProto.UINT8, shape))
        self._names = {recording.input: self._add("Transpose", INPUT, perm=[0, 3, 1, 2])}
        for step in recording.steps:
            names = self._translate(step)
            self._names.update(zip(step.outputs, [names] if isinstance(names, str) else names, strict=True))
        graph.output.extend(onnx.ValueInfoProto(name=self._names[value]) for value in leaves(recording.result, Value))

    def _translate(self, step: Step) -> str | list[str]:
        """The names of its outputs."""
        add, shape = self._add, step.outputs[0].shape
        options = {key: value for key, value in step.kwargs.items() if key != "inplace"}
        match step.name.removesuffix("_"), step.args, options:
            case "conv2d", arguments, _:
                x, weight, bias, stride, padding, dilation, groups = convolution_arguments(*arguments, **options)
                geometry = {"strides": pair(stride), "pads": pair(padding) * 2, "dilations": pair(dilation)}
                return add("Conv", x, weight, *([] if bias is None else [bias]), group=groups, **geometry)
            case "batch_norm", [x, mean, variance], {"training": False, "weight": Tensor(), "bias": Tensor() as bias}:
                return add("BatchNormalization", x, options["weight"], bias, mean, variance, epsilon=options["eps"])
            case "add" | "mul" as name, [Value() as x, Value() | Tensor() as y], _ if not options:
                if x.dtype == y.dtype:
                    return add(name.title(), x, y)
            case name, [x], _ if name in _ACTIVATIONS:
                return add(_ACTIVATIONS[name], x)
            case "hardsigmoid", [x], _:
                return add("HardSigmoid", x, alpha=1 / 6, beta=0.5)
            case "hardtanh", [x], {"min_val": low, "max_val": high}:
                return add("Clip", x, float(low), float(high))
            case "leaky_relu", [x], {"negative_slope": slope}:
                return add("LeakyRelu", x, alpha=float(slope))
            case "silu", [x], _:
                return add("Mul", x, add("Sigmoid", x))
            case "max_pool2d", [x, int(side)], {"stride": int(stride), "padding": int(padding), "dilation": 1}:
                if not options["ceil_mode"] or (padding == 0 and stride <= side):  # or the last window is disputed
                    geometry = {"kernel_shape": [side] * 2, "strides": [stride] * 2, "pads": [padding] * 4}
                    return add("MaxPool", x, ceil_mode=options["ceil_mode"], **geometry)
            case "avg_pool2d", [x, side, stride, 0, bool(ceil_mode), False, None], _ if side == stride:
                return add("AveragePool", x, kernel_shape=pair(side), strides=pair(side), ceil_mode=ceil_mode)
            case "mean", [x, [2, 3]], {"keepdim": True} if len(shape) == 4:
                return add("GlobalAveragePool", x)
            case "rms_norm", [x, [_]], {"weight": Tensor() as weight, "eps": float(epsilon)}:
                mean_square = add("ReduceMean", add("Mul", x, x), [-1])
                return add("Mul", add("Div", x, add("Sqrt", add("Add", mean_square, epsilon))), weight)
            case "interpolate", [x], {"mode": "nearest", "scale_factor": None}:
                # At other ratios, the two libraries may round to different neighbours.
                if all(new in (2 * old - 1, 2 * old) for old, new in zip(x.shape[2:], shape[2:], strict=True)):
                    rule = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
                    return add("Resize", x, "", "", shape, **rule)
            case "to", [x, torch.float32], _:
                return add("Cast", x, to=1)
            case "permute", [x, int(), *_], _:
                return add("Transpose", x, perm=[axis % len(shape) for axis in step.args[1:]])
            case "contiguous" | "flatten" | "unflatten", [x, *_], _:
                return add("Reshape", x, shape)
            case "cat", [parts], {"dim": axis}:
                return add("Concat", *parts, axis=axis)
            case "split", [x, _], {"dim": axis}:
                sizes = [output.shape[axis] for output in step.outputs]
                return self._node("Split", [x, sizes], len(sizes), axis=axis)
        raise NotRecordable(f"this form of {step.name} has no translation")

    def _add(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        return self._node(operator, inputs, 1, **attributes)[0]

    def _node(self, operator: str, inputs: Sequence[Any], count: int, **attributes: Any) -> list[str]:
        from onnx.helper import make_node

        nodes = self.model.graph.node
        outputs = [f"{operator} {len(nodes)}.{number}" for number in range(count)]
        nodes.append(make_node(operator, list(map(self._name, inputs)), outputs, **attributes))
        return outputs

    def _name(self, input: Any) -> str:
        """Of a name, a value, or a constant, which joins the graph."""
        from onnx.numpy_helper import from_array

        if isinstance(input, str | Value):
            return input if isinstance(input, str) else self._names[input]
        constant = torch.as_tensor(input, dtype=torch.float32 if isinstance(input, float) else None, device="cpu")
        constants = self.model.graph.initializer
        constants.append(from_array(constant.numpy(force=True), f"constant {len(constants)}"))
        return str(constants[-1].name)


def _check(recording: Recording) -> None:
    """ONNX has values and no views, so a write must not reach a tensor that shares its memory."""
    if recording.input.dtype != torch.uint8:
        raise NotRecordable("the input is no image")
    shared: set[Value] = set()
    for step in recording.steps:
        if any(output.dtype != torch.float32 for output in step.outputs):
            raise NotRecordable(f"{step.name} is not in float32")
        if step.name in _VIEWS:
            shared.update(step.inputs, step.outputs)
        elif (step.name.endswith("_") or step.kwargs.get("inplace")) and step.inputs[0] in shared:
            raise NotRecordable(f"{step.name} writes through a view")
        elif "out" in step.kwargs:
            raise NotRecordable(f"{step.name} writes into another tensor")
