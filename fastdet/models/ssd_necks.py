"""The layers between a backbone and SSD's heads, which turn its maps into six sources."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional as F

from fastdet.models.backbone import FeatureMap
from fastdet.models.layers import ConvReLU, L2Norm, conv_norm
from fastdet.models.priors import IMAGE_SIZE

_LEVELS = 6


class Neck(nn.Module):
    """Refines the backbone's maps, then appends coarser ones with pairs of 1 x 1 and 3 x 3 convolutions."""

    def __init__(self, maps: Sequence[FeatureMap], extra_widths: Sequence[int]) -> None:
        super().__init__()
        self.maps = list(maps)
        self.extras = nn.ModuleList()
        for width in extra_widths:
            channels, side, stride = self.maps[-1]
            if side in (3, 5):  # without padding, as the paper's last two
                shrink, side = ConvReLU(width // 2, width, 3), side - 2
            else:  # with a stride on a 1 x 1 map, oneDNN leaves part of the bfloat16 gradient uninitialised
                shrink, side = ConvReLU(width // 2, width, 3, min(side, 2), 1), (side + 1) // 2
            stride = IMAGE_SIZE // side if side <= 3 else 2 * stride  # the coarsest cells are spread over the image
            self.extras.append(nn.Sequential(ConvReLU(channels, width // 2, 1), shrink))
            self.maps.append(FeatureMap(width, side, stride))

    def forward(self, features: list[Tensor]) -> list[Tensor]:
        sources = self._refine(features)
        for extra in self.extras:
            sources.append(extra(sources[-1]))
        return sources

    def _refine(self, features: list[Tensor]) -> list[Tensor]:
        raise NotImplementedError


class PaperNeck(Neck):
    """For VGG16: L2Norm on the first map, and four extras."""

    def __init__(self, maps: Sequence[FeatureMap]) -> None:
        super().__init__(maps, (512, 256, 256, 256))
        self.l2norm = L2Norm(maps[0].channels)

    def _refine(self, features: list[Tensor]) -> list[Tensor]:
        return [self.l2norm(features[0]), features[1]]


class TopDownNeck(Neck):
    """For timm backbones: narrow maps, each with the coarser one added in, as in a feature pyramid.

    A classifier's stride-8 features say little about classes; this lends them the deep layers' at a small cost.
    """

    WIDTH = 128

    def __init__(self, maps: Sequence[FeatureMap]) -> None:
        super().__init__([own._replace(channels=self.WIDTH) for own in maps], [self.WIDTH] * (_LEVELS - len(maps)))
        self.laterals = nn.ModuleList(nn.Sequential(*conv_norm(own.channels, self.WIDTH, 1)) for own in maps)

    def _refine(self, features: list[Tensor]) -> list[Tensor]:
        merged = [lateral(feature) for lateral, feature in zip(self.laterals, features, strict=True)]
        for level in reversed(range(len(merged) - 1)):
            merged[level] = merged[level] + F.interpolate(merged[level + 1], merged[level].shape[-2:])
        return [feature.relu() for feature in merged]
