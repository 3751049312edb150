"""fastdet's operators around your own network, priors and training loop.

A tiny one-level detector learns to find bright rectangles. Run: python examples/own_training_loop.py
"""

import torch
from torch import Tensor, nn

from fastdet import ops

SIDE, CELLS, NUM_CLASSES = 64, 8, 3  # a rectangle's class is its colour channel


def random_batch(size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Images with one or two rectangles each, and their padded `boxes [B,G,4]` (in 0..1) and `labels [B,G]`."""
    images = 0.3 * torch.rand(size, NUM_CLASSES, SIDE, SIDE)
    all_boxes, all_labels = [], []
    for image in images:
        labels = torch.randperm(NUM_CLASSES)[: int(torch.randint(1, 3, ()))]
        corners = torch.randint(0, SIDE - 24, (len(labels), 2))
        boxes = torch.cat([corners, corners + torch.randint(14, 24, (len(labels), 2))], dim=1)
        for label, (x1, y1, x2, y2) in zip(labels, boxes, strict=True):
            image[label, y1:y2, x1:x2] = 1
        all_boxes.append(boxes / SIDE)
        all_labels.append(labels)
    return images, *ops.pad_targets(all_boxes, all_labels)


class TinyDetector(nn.Module):
    """One prior per cell. Column 0 of the logits is the background; labels never count it."""

    def __init__(self) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for inputs, outputs, stride in [(3, 16, 2), (16, 32, 2), (32, 32, 2), (32, 32, 1)]:
            layers += [nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.ReLU()]
        self.layers = nn.Sequential(*layers, nn.Conv2d(32, 4 + 1 + NUM_CLASSES, 3, padding=1))

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        values = self.layers(images).flatten(2).transpose(1, 2)
        return values[..., :4], values[..., 4:]


def main(steps: int = 150) -> float:
    torch.manual_seed(0)
    centres = (torch.arange(CELLS) + 0.5) / CELLS
    rows_first = torch.cartesian_prod(centres, centres).flip(1)
    priors = torch.cat([rows_first, torch.full_like(rows_first, 0.3)], dim=1)  # cx, cy, w, h

    model = TinyDetector()
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    for step in range(1, steps + 1):
        images, boxes, labels = random_batch(16)
        localization, confidence = ops.multibox_loss(*model(images), priors, boxes, labels)
        optimizer.zero_grad()
        (localization + confidence).backward()
        optimizer.step()
        if step % 50 == 0:
            print(f"step {step}: localization {localization.item():.3f}, confidence {confidence.item():.3f}")

    images, boxes, labels = random_batch(64)
    with torch.no_grad():
        found = ops.ssd_detect(*model.eval()(images), priors, score_threshold=0.5, max_detections=5)
    hits = (ops.box_iou(boxes, found.boxes) > 0.5) & (labels[:, :, None] == found.labels[:, None, :])
    recall = hits.any(dim=2)[labels >= 0].float().mean().item()
    print(f"Found {recall:.0%} of the rectangles in new images")
    return recall


if __name__ == "__main__":
    main()
