"""torchvision's detectors at toy size, and data for them."""

from functools import partial

import torch
from torch import nn
from torchvision.models import detection
from torchvision.models.detection import faster_rcnn, keypoint_rcnn, mask_rcnn, retinanet, ssdlite
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator
from torchvision.ops import MultiScaleRoIAlign

CLASSES, CHANNELS = 5, 32
SIZES = {"min_size": 64, "max_size": 96}


class Backbone(nn.Module):
    def __init__(self, out_channels=CHANNELS):
        super().__init__()
        self.out_channels = out_channels
        self.first, self.second = nn.Conv2d(3, CHANNELS, 8, 8), nn.Conv2d(CHANNELS, CHANNELS, 2, 2)

    def forward(self, images):
        first = self.first(images)
        return {"0": first, "1": self.second(first)}


def anchors():
    return AnchorGenerator(((10, 16), (24, 40)), ((0.5, 1.0, 2.0),) * 2)


def ssd(head=None):
    priors = DefaultBoxGenerator([[2], [2]], 0.2, 0.6)
    return detection.ssd.SSD(Backbone([CHANNELS] * 2), priors, (64, 80), CLASSES, head=head)


def retina(version):
    head = retinanet.RetinaNetHead(CHANNELS, 6, CLASSES, partial(nn.GroupNorm, 4) if version == 2 else None)
    head.regression_head._loss_type = "giou" if version == 2 else "l1"
    for part in (head.classification_head, head.regression_head):
        part.conv = part.conv[:1]
    nn.init.normal_(head.classification_head.cls_logits.weight, std=1 if version == 1 else 0.1)
    return detection.RetinaNet(Backbone(), CLASSES, anchor_generator=anchors(), head=head, **SIZES)


def fcos():
    head = detection.fcos.FCOSHead(CHANNELS, 1, CLASSES, num_convs=1)
    nn.init.normal_(head.classification_head.cls_logits.weight, std=0.1)
    nn.init.ones_(head.regression_head.bbox_reg.bias)
    points = AnchorGenerator(((4,), (8,)), ((1.0,),) * 2)
    return detection.FCOS(Backbone(), CLASSES, anchor_generator=points, head=head, **SIZES)


def rcnn(kind, **more):
    return kind(
        Backbone(),
        rpn_anchor_generator=anchors(),
        rpn_pre_nms_top_n_train=120,
        rpn_post_nms_top_n_test=40,
        rpn_batch_size_per_image=32,
        box_roi_pool=pool(),
        box_head=faster_rcnn.TwoMLPHead(CHANNELS * 4, 16),
        box_predictor=faster_rcnn.FastRCNNPredictor(16, CLASSES),
        box_batch_size_per_image=24,
        box_detections_per_img=12,
        **SIZES,
        **more,
    )


def pool():
    return MultiScaleRoIAlign(["0", "1"], 2, 1)


BUILDERS = {
    "ssd": ssd,
    "ssdlite": lambda: ssd(ssdlite.SSDLiteHead([CHANNELS] * 2, [4, 4], CLASSES, nn.BatchNorm2d)),
    "retinanet": lambda: retina(1),
    "retinanet_v2": lambda: retina(2),
    "fcos": fcos,
    "faster_rcnn": lambda: rcnn(detection.FasterRCNN),
    "mask_rcnn": lambda: rcnn(
        detection.MaskRCNN,
        mask_roi_pool=pool(),
        mask_head=nn.Identity(),
        mask_predictor=mask_rcnn.MaskRCNNPredictor(CHANNELS, 4, CLASSES),
    ),
    "keypoint_rcnn": lambda: rcnn(
        detection.KeypointRCNN,
        keypoint_roi_pool=pool(),
        keypoint_head=nn.Identity(),
        keypoint_predictor=keypoint_rcnn.KeypointRCNNPredictor(CHANNELS, 2),
    ),
}


def build(name, dtype=torch.float64):
    """By default in float64, where rounding does not decide between two boxes."""
    torch.manual_seed(0)
    return BUILDERS[name]().to(dtype)


def batch(counts=(5, 0, 2), dtype=torch.float64, seed=0):
    """Images of several shapes, with this many objects each."""
    generator = torch.Generator().manual_seed(seed)
    rand = partial(torch.rand, generator=generator, dtype=dtype)
    images, targets = [], []
    for index, count in enumerate(counts):
        height, width = 64, 96 - 13 * index
        corners = rand(count, 2) * torch.tensor([width - 30, height - 30])
        boxes = torch.cat([corners, corners + 3 + 27 * rand(count, 2)], 1)
        images.append(rand(3, height, width))
        targets.append(
            {
                "boxes": boxes,
                "labels": torch.randint(1, CLASSES, (count,), generator=generator),
                "masks": (rand(count, height, width) > 0.5).byte(),
                "keypoints": nn.functional.pad(corners + 2, (0, 1), value=1)[:, None].repeat(1, 2, 1).float(),
            }
        )
    return images, targets
