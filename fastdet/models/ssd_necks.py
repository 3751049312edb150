"""The layers between a backbone and SSD's heads, which turn its maps into the heads' sources."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional as F

from fastdet.framing import Size
from fastdet.models.backbone import FeatureMap
from fastdet.models.layers import ConvReLU, L2Norm, conv_norm
from fastdet.models.priors import level_count


class Neck(nn.Module):
    """Refines the backbone's maps, then appends coarser ones, the extras.

    For each source, it gives the `channels`, and the `cells` and the `steps` between them, across and down.
    """

    def __init__(self, maps: Sequence[FeatureMap], input_size: Size) -> None:
        super().__init__()
        self.channels, self.cells = [own.channels for own in maps], [own.size for own in maps]
        self.steps = [(own.stride, own.stride) for own in maps]
        self.extras = nn.ModuleList()
        self._add_extras(input_size)

    def _add_extras(self, input_size: Size) -> None:
        raise NotImplementedError

    def _add_convolutions(self, input_size: Size, widths: Sequence[int]) -> None:
        """A 1 x 1 and a 3 x 3 convolution for each map that is missing of SSD's six or seven."""
        for width in widths[: max(level_count(input_size) - len(self.cells), 0)]:
            shrink, cells = self._shrinking_layer(width, self.cells[-1])
            self.extras.append(nn.Sequential(ConvReLU(self.channels[-1], width // 2, 1), shrink))
            across, down = (  # the coarsest cells are spread over the image
                side // count if count <= 3 else 2 * step
                for side, count, step in zip(input_size, cells, self.steps[-1], strict=True)
            )
            self.channels.append(width)
            self.cells.append(cells)
            self.steps.append((across, down))

    def _shrinking_layer(self, width: int, cells: Size) -> tuple[ConvReLU, Size]:
        across, down = cells
        if cells in ((3, 3), (5, 5)):  # without padding, as SSD300's last two
            return ConvReLU(width // 2, width, 3), (across - 2, down - 2)
        # With a stride along a side of 1, oneDNN leaves part of the bfloat16 gradient uninitialised.
        stride = min(down, 2), min(across, 2)
        return ConvReLU(width // 2, width, 3, stride, 1), ((across + 1) // 2, (down + 1) // 2)

    def forward(self, features: list[Tensor]) -> list[Tensor]:
        sources = self._refine(features)
        for extra in self.extras:
            sources.append(extra(sources[-1]))
        return sources

    def _refine(self, features: list[Tensor]) -> list[Tensor]:
        raise NotImplementedError


class PaperNeck(Neck):
    """For VGG16: L2Norm on the first map, and four or five extras."""

    def __init__(self, maps: Sequence[FeatureMap], input_size: Size) -> None:
        super().__init__(maps, input_size)
        self.l2norm = L2Norm(maps[0].channels)

    def _add_extras(self, input_size: Size) -> None:
        self._add_convolutions(input_size, (512, 256, 256, 256, 256))

    def _shrinking_layer(self, width: int, cells: Size) -> tuple[ConvReLU, Size]:
        if cells == (2, 2):  # as SSD512's last
            return ConvReLU(width // 2, width, 4, padding=1), (1, 1)
        return super()._shrinking_layer(width, cells)

    def _refine(self, features: list[Tensor]) -> list[Tensor]:
        return [self.l2norm(features[0]), features[1]]


class TopDownNeck(Neck):
    """For timm backbones: narrow maps, each with the coarser one added in, as in a feature pyramid.

    A classifier's stride-8 features say little about classes; this lends them the deep layers' at a small cost.
    """

    WIDTH = 128

    def __init__(self, maps: Sequence[FeatureMap], input_size: Size) -> None:
        super().__init__([own._replace(channels=self.WIDTH) for own in maps], input_size)
        self.laterals = nn.ModuleList(nn.Sequential(*conv_norm(own.channels, self.WIDTH, 1)) for own in maps)

    def _add_extras(self, input_size: Size) -> None:
        self._add_convolutions(input_size, [self.WIDTH] * level_count(input_size))

    def _refine(self, features: list[Tensor]) -> list[Tensor]:
        merged = [lateral(feature) for lateral, feature in zip(self.laterals, features, strict=True)]
        for level in reversed(range(len(merged) - 1)):
            merged[level] = merged[level] + F.interpolate(merged[level + 1], merged[level].shape[-2:])
        return [feature.relu() for feature in merged]


class PoolingNeck(TopDownNeck):
    """For a shared head: coarser maps are pooled, so all hold features of one kind (Jin et al., arXiv:1807.03284)."""

    _MOST_CELLS = 5.6  # along the coarsest map's longer side, where the larger priors span three quarters of it

    def _add_extras(self, input_size: Size) -> None:
        while (step := self.steps[-1][0]) * self._MOST_CELLS < max(input_size):
            across, down = self.cells[-1]
            self.extras.append(nn.AvgPool2d((min(down, 2), min(across, 2)), ceil_mode=True, count_include_pad=False))
            self.channels.append(self.WIDTH)
            self.cells.append(((across + 1) // 2, (down + 1) // 2))
            self.steps.append((2 * step, 2 * step))
