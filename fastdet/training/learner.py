"""A model with everything that a training step changes: its optimiser, loss scale and averaged weights."""

import copy
from collections import defaultdict
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import get_ema_multi_avg_fn

from fastdet import hardware
from fastdet.errors import FastdetError
from fastdet.models import Detector
from fastdet.training.batches import Batch
from fastdet.training.distributed import ProcessGroup
from fastdet.training.settings import Settings

_AVERAGE_EVERY = 4  # steps; neighbouring steps hardly differ, and an update reads every weight
_AVERAGED_SHARE = 0.1  # of the steps so far, so that the average suits a run of any length
_MOST_AVERAGED_STEPS = 5_000


class Learner:
    """Attributes: `model` is being trained; `result` is the one to validate and save, its average or itself."""

    def __init__(self, model: Detector, settings: Settings, group: ProcessGroup) -> None:
        self._settings, self._group = settings, group
        self.dtype = hardware.choose_dtype(group.device, settings.precision)
        model.freeze(settings.freeze or 0)
        self.model = model.to(group.device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
        self._network = DistributedDataParallel(model, gradient_as_bucket_view=True) if group.world_size > 1 else model
        self.result: Detector = copy.deepcopy(model).eval() if settings.average else model
        self._trainable = {name: own for name, own in model.named_parameters() if own.requires_grad}
        # The optimiser gets contiguous views: on a CPU it would transpose each channels-last gradient, to no purpose.
        self._views = {name: _channels_last(own.detach()) for name, own in self._trainable.items()}
        self._optimizer = _make_optimizer(self._views, settings, is_fused=group.device.type in ("cpu", "cuda"))
        self._scaler = torch.amp.GradScaler(group.device.type, enabled=self.dtype == torch.float16)

    def step(self, batch: Batch, number: int, learning_rate: float) -> Tensor:
        """Take step `number` (from 0) and return its loss, without waiting for the device."""
        loss = self.backward(batch)
        for name, parameter in self._trainable.items():
            self._views[name].grad = None if parameter.grad is None else _channels_last(parameter.grad)
            parameter.grad = None
        if self._settings.clip_value or self._settings.clip_norm:
            self._scaler.unscale_(self._optimizer)
        if self._settings.clip_value:
            nn.utils.clip_grad_value_(self._views.values(), self._settings.clip_value)
        if self._settings.clip_norm:
            nn.utils.clip_grad_norm_(self._views.values(), self._settings.clip_norm)
        for parameters in self._optimizer.param_groups:
            parameters["lr"] = learning_rate * parameters["rate_share"]
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()
        if self.result is not self.model:
            self._update_average(number + 1)
        return loss

    def backward(self, batch: Batch) -> Tensor:
        """Leave in the parameters the gradients of the whole group's batch. The group's mean loss is that batch's."""
        images, boxes, labels = batch
        try:
            with hardware.autocast(self._group.device, self.dtype):
                outputs = self._network(images)
        except ValueError as error:
            if "more than 1 value per channel" not in str(error):
                raise
            raise FastdetError(
                "This model has batch norm on a 1x1 map, which needs at least 2 images per process: raise --batch-size"
            ) from error
        weight = self._settings.localization_weight
        loss: Tensor = self.model.loss(outputs, boxes, labels, localization_weight=1.0 if weight is None else weight)
        if self._group.world_size > 1:
            # Each process divided by its own count, and DistributedDataParallel will divide by the group's size.
            count = self.model.loss_count(boxes, labels)
            loss = loss * (count.clamp(min=1) * self._group.world_size / self._group.sum(count.clone()).clamp(min=1))
        torch.autograd.backward(self._scaler.scale(loss))
        return loss.detach()

    def _update_average(self, steps: int) -> None:
        window = min(steps * _AVERAGED_SHARE, _MOST_AVERAGED_STEPS)
        interval = _AVERAGE_EVERY if window > _AVERAGE_EVERY else 1
        if steps % interval == 0:
            average = get_ema_multi_avg_fn(max(0.0, 1 - interval / window))  # type: ignore[no-untyped-call]
            average(_changing_tensors(self.result), _changing_tensors(self.model), None)

    def is_finite(self) -> bool:
        return bool(torch.stack([tensor.sum() for tensor in _changing_tensors(self.model)]).isfinite().all())

    def state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Tensors and JSON values from which `load_state` continues exactly."""
        tensors = {f"model/{name}": tensor for name, tensor in self.model.state_dict().items()}
        if self.result is not self.model:
            tensors |= {f"average/{name}": tensor for name, tensor in self.result.state_dict().items()}
        for name, view in self._views.items():
            for key, tensor in self._optimizer.state.get(view, {}).items():
                if tensor is not None:
                    tensors[f"optimizer:{name}/{key}"] = tensor.movedim(3, 1) if tensor.ndim == 4 else tensor
        return tensors, self._scaler.state_dict()

    def load_state(self, tensors: dict[str, Tensor], scaler: dict[str, Any]) -> None:
        """The rest of a `state`, whose `model` part the model already has."""
        parts = state_parts(tensors)
        if self.result is not self.model:
            self.result.load_state_dict(parts["average"])
        for name, view in self._views.items():
            for key, tensor in parts[f"optimizer:{name}"].items():
                # Fused optimisers walk raw memory, so a moment must be laid out like its parameter.
                place = view.new_empty(()) if key == "step" else torch.empty_like(view)
                self._optimizer.state[view][key] = place.copy_(_channels_last(tensor))
        if scaler:
            self._scaler.load_state_dict(scaler)


def state_parts(tensors: dict[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    parts: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for full_name, tensor in tensors.items():
        part, _, name = full_name.partition("/")
        parts[part][name] = tensor
    return parts


def _changing_tensors(model: Detector) -> list[Tensor]:
    trainable = [parameter.detach() for parameter in model.parameters() if parameter.requires_grad]
    return trainable + [buffer for buffer in model.buffers() if buffer.is_floating_point()]


def _channels_last(tensor: Tensor) -> Tensor:
    return tensor.movedim(1, 3) if tensor.ndim == 4 else tensor


def _make_optimizer(parameters: dict[str, Tensor], settings: Settings, is_fused: bool) -> torch.optim.Optimizer:
    members: dict[tuple[Any, Any], list[Tensor]] = defaultdict(list)
    for name, parameter in parameters.items():
        share = settings.backbone_rate if name.startswith("backbone.") else 1.0
        members[share, settings.weight_decay if parameter.ndim > 1 else 0.0].append(parameter)
    groups = [{"params": own, "rate_share": share, "weight_decay": decay} for (share, decay), own in members.items()]
    momentum = float(settings.momentum or 0)
    if settings.optimizer == "sgd":
        optimizer = torch.optim.SGD(groups, momentum=momentum, fused=is_fused)
        # The fused kernel allocates these in its first step, and leaves them unset if the loss scaler skips that step.
        for parameter in chain(*members.values()) if momentum else ():
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return optimizer
    return torch.optim.AdamW(groups, betas=(momentum, 0.99), fused=is_fused)
