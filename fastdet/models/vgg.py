"""VGG16 as SSD uses it, with the two first classifier layers turned into convolutions."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from torch import Tensor, nn

from fastdet.framing import Size
from fastdet.models.backbone import Backbone, FeatureMap, chain_parameters_up_to
from fastdet.models.detector import Normalization
from fastdet.models.layers import ConvReLU
from fastdet.models.tensor_files import download_weights_error, read_tensors

CAFFE_NORMALIZATION = Normalization((123.0, 117.0, 104.0), (1.0, 1.0, 1.0))
TORCHVISION_CAFFE_NORMALIZATION = Normalization([255 * mean for mean in (0.48235, 0.45882, 0.40784)], (1.0, 1.0, 1.0))
IMAGENET_NORMALIZATION = Normalization((123.675, 116.28, 103.53), (58.395, 57.12, 57.375))

# The convolutions' places in the usual nn.Sequential, where ReLUs count too. Checkpoints name them so.
SEQUENTIAL_INDICES = (0, 2, 5, 7, 10, 12, 14, 17, 19, 21, 24, 26, 28, 31, 33)

_PRETRAINED = "vgg16.tv_in1k"
_TIMM_CLASSIFIER = ("pre_logits.fc1", "pre_logits.fc2")
_STAGES = ((64, 64), (128, 128), (256, 256, 256), (512, 512, 512), (512, 512, 512))
_CONV4_3_END = 13  # ten convolutions and three pools


class VGG16(Backbone):
    """Gives conv4_3 (38 x 38) and fc7 (19 x 19) for 300-pixel images."""

    def __init__(self, input_size: Size = (300, 300)) -> None:
        super().__init__()
        width, height = ((side // 4 + 1) // 2 for side in input_size)  # only the third pool rounds up
        self.maps = [FeatureMap(512, (width, height), 8), FeatureMap(1024, (width // 2, height // 2), 16)]
        self.layers = nn.ModuleList()
        inputs = 3
        for number, widths in enumerate(_STAGES, start=1):
            for width in widths:
                self.layers.append(ConvReLU(inputs, width, 3, padding=1))
                inputs = width
            self.layers.append(nn.MaxPool2d(3, 1, 1) if number == 5 else nn.MaxPool2d(2, ceil_mode=number == 3))
        self.layers.extend([ConvReLU(512, 1024, 3, padding=6, dilation=6), ConvReLU(1024, 1024, 1)])

    def forward(self, images: Tensor) -> list[Tensor]:
        features, sources = images, []
        for count, layer in enumerate(self.layers, start=1):
            features = layer(features)
            if count in (_CONV4_3_END, len(self.layers)):
                sources.append(features)
        return sources

    def parameters_up_to(self, stride: int) -> Iterator[nn.Parameter]:
        return chain_parameters_up_to(self.layers, stride)

    def convolution_names(self) -> list[str]:
        return [f"layers.{index}" for index, layer in enumerate(self.layers) if isinstance(layer, ConvReLU)]

    def load_classifier(self, weights: Mapping[str, Tensor]) -> Normalization:
        """Take `vgg16_reducedfc.pth`, or timm's or torchvision's VGG16, and return the input that it expects."""
        is_reduced = "33.bias" in weights
        source = weights if is_reduced else _reduce_classifier(weights)
        renamed = {
            f"{name}.{kind}": source[f"{index}.{kind}"]
            for name, index in zip(self.convolution_names(), SEQUENTIAL_INDICES, strict=True)
            for kind in ("weight", "bias")
        }
        # torchvision's IMAGENET1K_FEATURES is Caffe's convolutions with a classifier of NaN. Ours then start afresh.
        is_features_only = not is_reduced and bool(source["31.weight"].isnan().any())
        if is_features_only:
            fc6, fc7 = self.convolution_names()[-2:]
            renamed |= {key: own for key, own in self.state_dict().items() if key.rpartition(".")[0] in (fc6, fc7)}
        self.load_state_dict(renamed)
        if is_features_only:
            return TORCHVISION_CAFFE_NORMALIZATION
        return CAFFE_NORMALIZATION if is_reduced else IMAGENET_NORMALIZATION


def download_vgg16() -> dict[str, Tensor]:
    """The ImageNet weights, from the Hugging Face cache or else the network."""
    from huggingface_hub import hf_hub_download

    try:
        path = hf_hub_download(f"timm/{_PRETRAINED}", "model.safetensors")
    except Exception as error:  # the hub client and its HTTP library share no narrower base
        raise download_weights_error(_PRETRAINED, error) from error
    return read_tensors(Path(path)).tensors


def _reduce_classifier(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Keep every fourth unit of the classifier, and every third tap of its 7 x 7 kernel (hence the dilation)."""
    fc6, fc7 = ("classifier.0", "classifier.3") if "classifier.0.weight" in weights else _TIMM_CLASSIFIER
    return {
        **{key.removeprefix("features."): value for key, value in weights.items()},
        "31.weight": weights[f"{fc6}.weight"].view(4096, 512, 7, 7)[::4, :, ::3, ::3],
        "31.bias": weights[f"{fc6}.bias"][::4],
        "33.weight": weights[f"{fc7}.weight"].view(4096, 4096, 1, 1)[::4, ::4],
        "33.bias": weights[f"{fc7}.bias"][::4],
    }
