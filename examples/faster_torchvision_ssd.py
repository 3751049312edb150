"""Speed up an existing torchvision SSD: keep its network and weights, and swap in fastdet's loss and detection.

Run: python examples/faster_torchvision_ssd.py
"""

import torch
from torch import Tensor, nn
from torchvision.models.detection import ssd300_vgg16
from torchvision.models.detection.ssd import SSD

from fastdet import ops


class FastSSD(nn.Module):
    """Takes and returns what the wrapped SSD (or SSDLite) does, with torchvision's labels, which start at 1.

    The loss differs where fastdet mends a fault: an image without objects still teaches, and two truths that want the
    same prior each get one. NMS runs before boxes are clipped to the image, and is not limited to `topk_candidates`.
    """

    def __init__(self, ssd: SSD) -> None:
        super().__init__()
        self.ssd = ssd

    def forward(
        self, images: list[Tensor], targets: list[dict[str, Tensor]] | None = None
    ) -> dict[str, Tensor] | list[dict[str, Tensor]]:
        batch, targets = self.ssd.transform(images, targets)
        features = list(self.ssd.backbone(batch.tensors).values())
        outputs = self.ssd.head(features)
        offsets, logits = outputs["bbox_regression"], outputs["cls_logits"]
        corners = self.ssd.anchor_generator(batch, features)[0]
        priors = torch.cat([(corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]], dim=1)

        if self.training:
            assert targets is not None, "training needs targets"
            boxes, labels = ops.pad_targets([own["boxes"] for own in targets], [own["labels"] - 1 for own in targets])
            localization, confidence = ops.multibox_loss(offsets, logits, priors, boxes, labels)
            return {"bbox_regression": localization, "classification": confidence}

        found = ops.ssd_detect(
            offsets,
            logits,
            priors,
            score_threshold=self.ssd.score_thresh,
            iou_threshold=self.ssd.nms_thresh,
            max_detections=self.ssd.detections_per_img,
        )
        found = found._replace(boxes=found.boxes.clamp(0, batch.tensors.shape[-1]), labels=found.labels + 1)
        original_sizes = [image.shape[-2:] for image in images]
        detections: list[dict[str, Tensor]] = self.ssd.transform.postprocess(
            found.to_dicts(), batch.image_sizes, original_sizes
        )
        return detections


def main() -> None:
    torch.manual_seed(0)
    ssd = ssd300_vgg16(weights=None, weights_backbone=None, num_classes=21)
    images = [torch.rand(3, 375, 500)]
    targets = [{"boxes": torch.tensor([[40.0, 60, 220, 300], [300, 100, 460, 200]]), "labels": torch.tensor([7, 15])}]
    with torch.no_grad():
        for name, model in [("torchvision", ssd), ("fastdet", FastSSD(ssd))]:
            losses = {term: round(value.item(), 3) for term, value in model.train()(images, targets).items()}
            print(f"{name}: {losses}, best score {model.eval()(images)[0]['scores'][0]:.3f}")


if __name__ == "__main__":
    main()
