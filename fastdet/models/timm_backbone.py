"""Any timm model as a backbone."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fastdet.errors import FastdetError
from fastdet.models.backbone import Backbone, FeatureMap
from fastdet.models.detector import Normalization
from fastdet.models.tensor_files import download_weights_error

_FINEST_STRIDE = 8
_PATCH_MULTIPLE = 32  # transformers want whole patches and windows


class TimmBackbone(Backbone):
    """The last feature map of each stride from 8 up."""

    def __init__(self, name: str, input_size: int, download: bool) -> None:
        super().__init__()
        self.name = name
        self.input_size = input_size
        self.net, self._padding = _create(name, input_size, download)
        self._strides: list[int] = self.net.feature_info.reduction()
        self._channels: list[int] = self.net.feature_info.channels()
        last_of_stride = {stride: index for index, stride in enumerate(self._strides) if stride >= _FINEST_STRIDE}
        self._chosen = list(last_of_stride.values()) or [len(self._strides) - 1]

        try:
            features = self._probe()
        except FastdetError:  # some, such as HRNet, add maps together whose sides must halve evenly
            self._padding = -input_size % _PATCH_MULTIPLE
            features = self._probe()
        self.maps = [FeatureMap(self._channels[i], features[i].shape[-1], self._strides[i]) for i in self._chosen]
        # DistributedDataParallel waits for a gradient of every trainable parameter.
        used = set(self._parameters_behind([features[index] for index in self._chosen]))
        for parameter in set(self.parameters()) - used:
            parameter.requires_grad_(False)

    @property
    def normalization(self) -> Normalization:
        config = self.net.pretrained_cfg
        return Normalization(*([255 * value for value in config[key]] for key in ("mean", "std")))

    def forward(self, images: Tensor) -> list[Tensor]:
        features = self._all_features(images)
        return [features[index] for index in self._chosen]

    def parameters_up_to(self, stride: int) -> Iterator[nn.Parameter]:
        early = [feature for feature, own in zip(self._probe(), self._strides, strict=True) if own <= stride]
        return iter(self._parameters_behind(early))

    def load_classifier(self, weights: Mapping[str, Tensor]) -> None:
        """Take the weights of the timm model of this name."""
        # timm's feature extractors rename `stages.0` to `stages_0`, or move everything under `model`.
        given = {key.replace(".", "_"): value for key, value in weights.items()}
        wanted = {key: key.removeprefix("model.").replace(".", "_") for key in self.net.state_dict()}
        self.net.load_state_dict({key: given[name] for key, name in wanted.items() if name in given})

    def _all_features(self, images: Tensor) -> list[Tensor]:
        features: list[Tensor] = self.net(F.pad(images, (0, self._padding) * 2) if self._padding else images)
        if getattr(self.net, "output_fmt", "NCHW") == "NHWC":
            return [feature.permute(0, 3, 1, 2) for feature in features]
        return features

    def _probe(self) -> list[Tensor]:
        """The features of a blank image: the only way to learn sizes and dependencies that works for every model."""
        modes = {module: module.training for module in self.modules()}
        blank = next(self.parameters()).new_zeros(1, 3, self.input_size, self.input_size)
        try:
            with torch.enable_grad():
                return self.eval()._all_features(blank)
        except (AssertionError, RuntimeError) as error:
            raise FastdetError(f"Backbone {self.name} cannot take {self.input_size}-pixel images: {error}") from error
        finally:
            for module, mode in modes.items():
                module.training = mode

    def _parameters_behind(self, features: list[Tensor]) -> list[nn.Parameter]:
        """The trainable parameters that `features` were computed from, by walking their autograd graph."""
        pending: list[Any] = [feature.grad_fn for feature in features]
        seen: set[Any] = {None}
        while pending:
            node = pending.pop()
            if node not in seen:
                seen.add(node)
                pending += [earlier for earlier, _ in node.next_functions]
        return [node.variable for node in seen if hasattr(node, "variable")]


def _create(name: str, input_size: int, download: bool) -> tuple[Any, int]:
    """The feature extractor, and the pixels to add below and right of an image for it."""
    import timm

    # This also refuses `hf-hub:` names, with which merely opening a model file would fetch from any repository.
    if not timm.is_model(name):
        raise FastdetError(f"Unknown backbone {name!r}. `timm.list_models(pretrained=True)` lists timm's names.")
    try:
        config = timm.get_pretrained_cfg(name)
    except RuntimeError as error:
        raise FastdetError(f"Unknown backbone {name!r}: {error}") from error
    if download and not (config and config.has_weights):
        raise FastdetError(f"timm has no pretrained weights for {name}; train it with --no-pretrained")
    is_fixed = bool(config and config.fixed_input_size)
    padding = -input_size % _PATCH_MULTIPLE if is_fixed else 0
    size: dict[str, Any] = {"img_size": input_size + padding} if is_fixed else {}
    try:
        return timm.create_model(name, pretrained=download, features_only=True, **size), padding
    except Exception as error:  # the hub client, its HTTP library and timm share no narrower base
        if download and not isinstance(error, AssertionError | AttributeError | TypeError):
            raise download_weights_error(name, error) from error
        raise FastdetError(f"timm cannot make {name} a {input_size}-pixel feature extractor: {error}") from error
