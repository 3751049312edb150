"""Any timm model as a backbone."""

import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fastdet.errors import FastdetError
from fastdet.framing import Size, side_or_pair, size_name
from fastdet.models.backbone import Backbone, FeatureMap
from fastdet.models.detector import Normalization
from fastdet.models.tensor_files import download_weights_error

_FINEST_STRIDE = 8
_PATCH_MULTIPLE = 32  # transformers want whole patches and windows


class TimmBackbone(Backbone):
    """The last feature map of each stride from 8 up."""

    def __init__(self, name: str, input_size: Size, download: bool) -> None:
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
            self._padding = _padding_for(input_size)
            features = self._probe()
        self.maps = [
            FeatureMap(self._channels[i], (features[i].shape[3], features[i].shape[2]), self._strides[i])
            for i in self._chosen
        ]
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

    def train(self, mode: bool = True) -> Self:
        # LeViT, TinyViT and others cache attention biases in evaluation mode. Some timm versions drop that cache only
        # on entering training mode, and would go on using it after the weights were loaded or averaged.
        super().train()
        return super().train(mode)

    def parameters_up_to(self, stride: int) -> Iterator[nn.Parameter]:
        early = [feature for feature, own in zip(self._probe(), self._strides, strict=True) if own <= stride]
        return iter(self._parameters_behind(early))

    def load_classifier(self, weights: Mapping[str, Tensor]) -> None:
        """Take the weights of the timm model of this name. Another model's raise `RuntimeError`."""
        # timm's feature extractors rename `stages.0` to `stages_0`, or move everything under `model` or `body`.
        own = self.net.state_dict()
        given = {key.replace(".", "_"): key for key in weights}
        wanted = {key: re.sub(r"^(model|body)\.", "", key).replace(".", "_") for key in own}
        sources = {key: given[name] for key, name in wanted.items() if name in given}

        # A deeper model of the family has all of our layers too: ResNet-34 those of ResNet-18.
        used = set(sources.values())
        parts = {key.partition(".")[0] for key in used}
        unused = [key for key in weights.keys() - used if key.endswith((".weight", ".gamma"))]
        suspects = {key for key in unused if key.partition(".")[0] in parts}
        if suspects and (surplus := suspects - self._classifier_weights().keys()):
            raise RuntimeError(f"it has layers that the backbone lacks, such as {min(surplus)}")

        if misfits := {source for key, source in sources.items() if weights[source].shape != own[key].shape}:
            resized = self._classifier_weights(weights)
            weights = {**weights, **{key: resized[key] for key in misfits & resized.keys()}}
        self.net.load_state_dict({key: weights[source] for key, source in sources.items()})

    def _classifier_weights(self, weights: Mapping[str, Tensor] | None = None) -> dict[str, Tensor]:
        """Of the whole model at our size. Given `weights`, timm resamples their position tables as for a download."""
        import timm

        size, _ = _size_options(self.net.pretrained_cfg.get("fixed_input_size", False), self.input_size)
        source = {"state_dict": dict(weights)} if weights else None
        try:
            # With another number of classes than the usual one, timm skips the file's last layer, whatever its size.
            with _quiet_loading():
                whole = timm.create_model(
                    self.name, bool(weights), pretrained_cfg_overlay=source, num_classes=1, **size
                )
        except Exception as error:  # each family has its own code for this
            raise RuntimeError(error) from error
        return dict(whole.state_dict())

    def _all_features(self, images: Tensor) -> list[Tensor]:
        right, below = self._padding
        features: list[Tensor] = self.net(F.pad(images, (0, right, 0, below)) if right or below else images)
        if getattr(self.net, "output_fmt", "NCHW") == "NHWC":
            return [feature.permute(0, 3, 1, 2) for feature in features]
        return features

    def _probe(self) -> list[Tensor]:
        """The features of a blank image: the only way to learn sizes and dependencies that works for every model."""
        modes = {module: module.training for module in self.modules()}
        blank = next(self.parameters()).new_zeros(1, 3, *reversed(self.input_size))
        try:
            with torch.enable_grad():
                return self.eval()._all_features(blank)
        except (AssertionError, RuntimeError) as error:
            size = size_name(self.input_size)
            raise FastdetError(f"Backbone {self.name} cannot take images of {size}: {error}") from error
        finally:
            self.train()  # drops what the probe left in caches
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


@contextmanager
def _quiet_loading() -> Iterator[None]:
    """timm warns of the classifier's weights, which a feature extractor leaves out on purpose."""
    logger = logging.getLogger("timm")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def has_fixed_size(name: str) -> bool:
    """Whether this is a timm model that has to be built for its input's size."""
    import timm

    with suppress(RuntimeError):  # building the model will name an unknown one
        return bool((config := timm.get_pretrained_cfg(name)) and config.fixed_input_size)
    return False


def _padding_for(input_size: Size) -> Size:
    return -input_size[0] % _PATCH_MULTIPLE, -input_size[1] % _PATCH_MULTIPLE


def _size_options(is_fixed: bool, input_size: Size) -> tuple[dict[str, Any], Size]:
    """What a model that is built for one size must be told, and the padding that brings images to that size."""
    right, below = _padding_for(input_size)
    padded = side_or_pair((input_size[1] + below, input_size[0] + right))  # timm puts the height first
    return ({"img_size": padded}, (right, below)) if is_fixed else ({}, (0, 0))


def _create(name: str, input_size: Size, download: bool) -> tuple[Any, Size]:
    """The feature extractor, and the pixels to add right of and below an image for it."""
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
    size, padding = _size_options(bool(config and config.fixed_input_size), input_size)
    try:
        with _quiet_loading():
            return timm.create_model(name, pretrained=download, features_only=True, **size), padding
    except Exception as error:  # the hub client, its HTTP library and timm share no narrower base
        if download and "size mismatch" in str(error):
            raise FastdetError(
                f"timm cannot fit the pretrained weights of {name} to images of {size_name(input_size)}; choose "
                "another backbone, or train from scratch with --no-pretrained"
            ) from error
        if download and not isinstance(error, AssertionError | AttributeError | TypeError):
            raise download_weights_error(name, error) from error
        raise FastdetError(f"timm cannot make {name} a {size_name(input_size)} feature extractor: {error}") from error
