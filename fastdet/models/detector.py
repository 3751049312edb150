"""The interface that lets training, evaluation, prediction and export be written once for every detector."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn

from fastdet import ops
from fastdet.errors import FastdetError
from fastdet.framing import Framing, Size, side_or_pair
from fastdet.models.backbone import Backbone
from fastdet.pixel_format import DEFAULT_PIXEL_FORMAT

DEFAULT_MIN_SCORE = 0.5
DEFAULT_IOU_THRESHOLD = 0.45
DEFAULT_MAX_DETECTIONS = 200


class Normalization(NamedTuple):
    """What the first layer expects: `(pixel - mean) / std` per RGB channel, with pixels in 0..255."""

    mean: Sequence[float]
    std: Sequence[float]


class Detector(nn.Module, ABC):
    """A one-stage detector. Boxes are `x1, y1, x2, y2` in 0..1, and ground truth is padded as for `fastdet.ops`.

    Attributes:
        input_size: the side of the square images that `forward` takes, or else their width and height.
        min_score: the threshold that prediction uses by default. Training sets it to the best on validation images.
        iou_threshold: the overlap above which NMS drops a box by default. The training recipe sets it.
        max_detections: the default cap per image. Training raises it for crowded images.
        pixel_format: how 16-bit images are brought to 0..255. Training measures their range.
    """

    architecture: ClassVar[str]
    _first_class_slot: ClassVar[int]  # where the classes start among the values predicted per prior or cell

    backbone: Backbone
    _pixel_scale: Tensor
    _pixel_shift: Tensor

    def __init__(
        self, num_classes: int, classes: Sequence[str] | None, input_size: Size, normalization: Normalization
    ) -> None:
        super().__init__()
        if num_classes < 1:
            raise FastdetError(f"num_classes must be at least 1, got {num_classes}")
        self._num_classes = int(num_classes)
        self.classes = [f"class_{label}" for label in range(num_classes)] if classes is None else classes
        self.input_size = side_or_pair(input_size)
        self._framing = Framing(input_size)
        self.normalization = Normalization(*([float(value) for value in values] for values in normalization))
        if not all(map(math.isfinite, [*normalization[0], *normalization[1]])) or 0 in normalization[1]:
            raise FastdetError(f"The mean and std must be finite, and the std not 0: got {self.normalization}")
        self.min_score = DEFAULT_MIN_SCORE
        self.iou_threshold = DEFAULT_IOU_THRESHOLD
        self.max_detections = DEFAULT_MAX_DETECTIONS
        self.pixel_format = DEFAULT_PIXEL_FORMAT
        self._input_dtype = torch.float32
        mean, std = torch.tensor(self.normalization, dtype=torch.float64).view(2, 3, 1, 1)
        self.register_buffer("_pixel_scale", (1 / std).float(), persistent=False)
        self.register_buffer("_pixel_shift", (-mean / std).float(), persistent=False)

    @property
    def num_classes(self) -> int:
        """The number of object classes; the background is not one."""
        return self._num_classes

    @property
    def classes(self) -> list[str]:
        """The class names, in label order. Assign to rename them; `with_classes` changes their number."""
        return self._classes

    @classes.setter
    def classes(self, names: Sequence[str]) -> None:
        if isinstance(names, str | Mapping | set):
            raise FastdetError(f"The class names must be a list in label order, not a {type(names).__name__}")
        if len(names) != self.num_classes:
            raise FastdetError(f"Got {len(names)} class names for {self.num_classes} classes (the background is none)")
        self._classes = list(names)

    @property
    def framing(self) -> Framing:
        """How prediction shows images to the model. They are stretched, until training or you assign another."""
        return self._framing

    @framing.setter
    def framing(self, framing: Framing) -> None:
        if framing.size != self._framing.size:
            raise FastdetError(f"The model takes inputs of {self._framing.size}, but the framing gives {framing.size}")
        self._framing = framing

    def forward(self, images: Tensor) -> Any:
        """Raw outputs for `images [B,3,height,width]`: RGB in 0..255, uint8 or float."""
        expected = (3, *reversed(self._framing.size))
        if tuple(images.shape[1:]) != expected:
            raise ValueError(f"images must have shape [B, {', '.join(map(str, expected))}], got {list(images.shape)}")
        normalized = images.to(self._pixel_scale.dtype) * self._pixel_scale + self._pixel_shift
        return self._predict(normalized.to(self._input_dtype))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Every cast and move comes here. Priors and the normalisation move, but never become a half."""
        constants = dict(self.named_buffers(recurse=False))
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self._input_dtype = fn(constants["_pixel_scale"].to(self._input_dtype)).dtype
        for name, exact in constants.items():
            if (converted := self.get_buffer(name)).dtype.itemsize < 4:
                setattr(self, name, exact.to(converted.device, torch.float32))
        return self

    def loss(self, outputs: Any, boxes: Tensor, labels: Tensor, *, localization_weight: float = 1.0) -> Tensor:
        """The training loss, a scalar: the sum of `loss_terms`, with the first one weighted."""
        localization, *others = self.loss_terms(outputs, boxes, labels)
        return sum(others, localization * localization_weight)

    @abstractmethod
    def loss_terms(self, outputs: Any, boxes: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
        """The loss operator's named terms, localization first."""

    @abstractmethod
    def loss_count(self, boxes: Tensor, labels: Tensor) -> Tensor:
        """What the loss is averaged over (it divides by at least 1), so that the losses of batches can be merged."""

    @abstractmethod
    def detect(self, outputs: Any, **options: Any) -> ops.Detections:
        """Detections after NMS, unclipped. The options are those of `fastdet.ops.multiclass_nms`."""

    @abstractmethod
    def candidates(self, outputs: Any) -> tuple[Tensor, Tensor]:
        """`boxes [B,N,4]` and `scores [B,N,C]` before NMS, in plain PyTorch, which any exporter can trace."""

    @abstractmethod
    def unrepresentable(self, boxes: Tensor, labels: Tensor) -> int:
        """How many of these truths the model has no fitting place for."""

    @abstractmethod
    def start_at_background(self) -> None:
        """Reset the output layers to predict no objects, which spares training its first, violent steps."""

    @abstractmethod
    def config(self) -> dict[str, Any]:
        """The constructor's arguments, classes and normalization aside, as JSON values."""

    @abstractmethod
    def _predict(self, images: Tensor) -> Any:
        """Raw outputs for normalised images."""

    @abstractmethod
    def _output_layers(self) -> dict[str, int]:
        """The layers that depend on the classes, each with the number of priors or cells that it predicts."""

    @classmethod
    def from_config(cls, config: dict[str, Any], classes: Sequence[str], normalization: Normalization) -> Self:
        """An untrained model of the shape that `config()` described."""
        arguments = {**config, "classes": classes, "normalization": normalization, "pretrained": False}
        return cls(len(classes), **arguments)

    def with_classes(self, classes: Sequence[str]) -> Self:
        """A copy that predicts `classes`. Those that this model knows, by name, keep their weights."""
        copy = self.from_config(self.config(), classes, self.normalization)
        copy.min_score, copy.max_detections, copy.pixel_format = self.min_score, self.max_detections, self.pixel_format
        copy.framing, copy.iou_threshold = self.framing, self.iou_threshold
        copy.start_at_background()
        self._copy_weights_to(copy)
        return copy

    def _copy_weights_to(self, other: "Detector") -> None:
        from fastdet.data.class_names import match_classes  # here, because fastdet.data loads OpenCV

        first = self._first_class_slot
        known = match_classes(list(map(str, other.classes)), list(map(str, self.classes)))
        weights, fresh = self.state_dict(), other.state_dict()
        for layer, groups in self._output_layers().items():
            for key in (f"{layer}.weight", f"{layer}.bias"):
                old, new = weights[key].unflatten(0, (groups, -1)), fresh[key].unflatten(0, (groups, -1))
                new[:, :first] = old[:, :first]
                new[:, first + other.num_classes :] = old[:, first + self.num_classes :]
                for label, own in enumerate(known):
                    if own is not None:
                        new[:, first + label] = old[:, first + own]
                weights[key] = fresh[key]
        other.load_state_dict(weights)

    def freeze(self, stride: int) -> None:
        """Fix the backbone's weights and statistics up to its last feature map of at most this stride."""
        for parameter in self.backbone.parameters_up_to(stride):
            parameter.requires_grad_(False)
        self.train(self.training)

    def train(self, mode: bool = True) -> Self:
        """As for any module, except that a frozen layer stays in evaluation mode, so its statistics stay too."""
        super().train(mode)
        for module in self.modules():
            own = list(module.parameters(recurse=False))
            if own and not any(parameter.requires_grad for parameter in own):
                module.training = False
        return self


def unwrap(model: nn.Module) -> Detector:
    """The detector inside any `torch.compile`, `DataParallel` and `DistributedDataParallel` wrappers."""
    for module in model.modules():
        if isinstance(module, Detector):
            return module
        if len(list(module.children())) != 1:
            break
    raise FastdetError(f"Expected an SSD300 or a YOLOv1, got a {type(model).__name__}")
