"""A `YOLO` object whose trainer, validator and predictor are accelerated, and so is each network that they build."""

import inspect
import warnings
from functools import cache
from typing import Any

import ultralytics
from ultralytics.models.yolo.detect import DetectionPredictor, DetectionTrainer, DetectionValidator
from ultralytics.utils import dist, torch_utils

from fastdet.adapters.checks import UnsupportedModelError
from fastdet.adapters.ultralytics import network, nms


class Trainer(DetectionTrainer):
    """For several GPUs, Ultralytics gives this class to each new process, which then accelerates its own network."""

    def get_validator(self) -> Any:
        # Now the network is final: distillation has copied its attributes, and the EMA has yet to copy it.
        model = torch_utils.unwrap_model(self.model)
        network.accelerate(getattr(model, "student_model", model))
        validator = super().get_validator()
        validator.__class__ = _accelerated(validator.__class__, nms.Validator)
        return validator

    def train(self) -> Any:
        # Older releases import the trainer by name, and so find the user's class instead of the one made from it.
        if type(self) is not Trainer and self.ddp and "cloudpickle" not in inspect.getsource(dist):
            _warn(f"this Ultralytics starts {type(self).__name__} anew for each GPU")
        return super().train()


class YOLO(ultralytics.YOLO):
    @property
    def task_map(self) -> dict[str, dict[str, Any]]:
        tasks: dict[str, dict[str, Any]] = super().task_map
        ours = {"trainer": Trainer, "validator": nms.Validator, "predictor": nms.Predictor}
        return tasks | {"detect": tasks["detect"] | ours}

    def train(self, trainer: Any = None, **kwargs: Any) -> Any:
        # Without a trainer, a list of data sets would be trained through the command line.
        metrics = super().train(_accelerated(trainer or Trainer, Trainer), **kwargs)
        network.accelerate(self.model)  # By now it has been read back from the best checkpoint.
        return metrics

    def val(self, validator: Any = None, **kwargs: Any) -> Any:
        return super().val(validator and _accelerated(validator, nms.Validator), **kwargs)

    def predict(self, source: Any = None, stream: bool = False, predictor: Any = None, **kwargs: Any) -> Any:
        return super().predict(source, stream, predictor and _accelerated(predictor, nms.Predictor), **kwargs)

    def tune(self, *args: Any, **kwargs: Any) -> Any:
        _warn("tune() trains in processes of its own")
        return super().tune(*args, **kwargs)


def accelerate(model: Any) -> None:
    if type(model) not in (ultralytics.YOLO, YOLO):
        raise UnsupportedModelError(f"fastdet accelerates Ultralytics' YOLO class, not {type(model).__name__}")
    if model.task != "detect":
        raise UnsupportedModelError(f"fastdet accelerates Ultralytics' detect task, not {model.task}")
    if isinstance(model.model, str):
        raise UnsupportedModelError(f"fastdet accelerates PyTorch models, not the exported {model.model}")
    predictor = model.predictor and _accelerated(model.predictor.__class__, nms.Predictor)
    nms.check()
    network.accelerate(model.model)
    model.__class__ = YOLO
    if predictor:
        model.predictor.__class__ = predictor


def restore(model: Any) -> None:
    if type(model) is YOLO:
        model.__class__ = ultralytics.YOLO
    if isinstance(model.predictor, nms.Predictor):
        model.predictor.__class__ = type(model.predictor).__bases__[-1]
    if not isinstance(model.model, str):
        network.restore(model.model)


@cache
def _accelerated(theirs: Any, ours: Any) -> Any:
    """Our trainer, validator or predictor, on top of the user's own if there is one."""
    (stock,) = ours.__bases__
    if theirs is stock:
        return ours
    if stock not in getattr(theirs, "__mro__", ()):
        raise UnsupportedModelError(f"fastdet can accelerate only a subclass of {stock.__name__}, not {theirs}")
    if issubclass(theirs, ours):
        return theirs
    if stock in (DetectionValidator, DetectionPredictor) and theirs.postprocess is not stock.postprocess:
        raise UnsupportedModelError(
            f"{theirs.__name__} overrides {stock.__name__}.postprocess, which fastdet would replace"
        )
    return type(theirs.__name__, (ours, theirs), {"__module__": theirs.__module__})


def _warn(reason: str) -> None:
    warnings.warn(f"{reason}, where fastdet does not accelerate it", stacklevel=3)
