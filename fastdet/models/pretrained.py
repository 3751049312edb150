"""Building a backbone by name, with or without a classifier's weights."""

import os
from pathlib import Path

from torch import Tensor

from fastdet.errors import FastdetError
from fastdet.framing import Size
from fastdet.models.backbone import Backbone
from fastdet.models.detector import Normalization
from fastdet.models.tensor_files import brief, check_finite, read_tensors
from fastdet.models.timm_backbone import TimmBackbone
from fastdet.models.vgg import CAFFE_NORMALIZATION, VGG16, download_vgg16

# False: random weights. True: download them. A path: read them from that file.
Pretrained = bool | str | os.PathLike[str]


def build_vgg16(input_size: Size, pretrained: Pretrained) -> tuple[Backbone, Normalization]:
    backbone = VGG16(input_size)
    if pretrained is False:
        return backbone, CAFFE_NORMALIZATION
    try:
        normalization = backbone.load_classifier(download_vgg16() if pretrained is True else _read(pretrained))
    except (KeyError, RuntimeError) as error:
        raise _mismatch(pretrained, "vgg16", error) from error
    check_finite(backbone.state_dict(), pretrained)
    return backbone, normalization


def build_timm(name: str, input_size: Size, pretrained: Pretrained) -> tuple[Backbone, Normalization]:
    backbone = TimmBackbone(name, input_size, download=pretrained is True)
    if not isinstance(pretrained, bool):
        try:
            backbone.load_classifier(_read(pretrained))
        except RuntimeError as error:
            raise _mismatch(pretrained, name, error) from error
        check_finite(backbone.state_dict(), pretrained)
    return backbone, backbone.normalization


def _read(path: str | os.PathLike[str]) -> dict[str, Tensor]:
    return read_tensors(Path(path)).tensors


def _mismatch(path: Pretrained, backbone: str, error: Exception) -> FastdetError:
    return FastdetError(
        f"{path} holds neither a detector that fastdet knows nor the weights of backbone {backbone} ({brief(error)})"
    )
