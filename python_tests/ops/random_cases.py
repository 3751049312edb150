"""Seeded random shapes and hostile values, from which a spec builds its random calls."""

import random

import torch

from python_tests.ops.support import INF, NAN, clustered_boxes

SPECIAL = (NAN, INF, -INF, 0.0, -0.0, 1e30, -1e30, 3e38, 1e-30)


class Case(random.Random):
    def __init__(self, seed, largest, exact):
        super().__init__(seed)
        torch.manual_seed(seed)
        self.largest = largest
        # Other operators run in float64, where rounding cannot reorder two values that differ.
        self.dtype = self.choice([torch.float32, torch.float32, torch.float64]) if exact else torch.float64

    def size(self, largest=None):
        """Spread evenly over the orders of magnitude."""
        return round((largest or self.largest) ** self.random())

    def threshold(self):
        return self.choice([0.0, 1.0, 0.5, 0.25, self.random(), self.random()])

    def spoil(self, values, special=SPECIAL):
        """The values, maybe rounded into ties, maybe with special ones among them."""
        if self.random() < 0.5:
            levels = self.choice([2, 16, 256])
            values = (values * levels).round() / levels
        special = torch.tensor(special, dtype=self.dtype)[torch.randint(len(special), values.shape)]
        return values.to(self.dtype).where(torch.rand(values.shape) >= self.choice([0, 0, 0.003, 0.1]), special)

    def boxes(self, *shape):
        count = torch.Size(shape).numel()
        boxes = clustered_boxes(count, self.size(), self.choice([0.02, 0.2, 0.9]), self.dtype)
        return self.spoil(boxes.view(*shape, 4))

    def truths(self, batch, classes):
        count = self.size(60)
        return self.boxes(batch, count), torch.randint(-1, classes, (batch, count))

    def detection_options(self):
        return {
            "score_threshold": self.choice([-INF, 0.0, 0.01, 0.5, 0.95]),
            "iou_threshold": self.threshold(),
            "top_k": self.choice([None, self.size()]),
            "max_detections": self.size(),
            "class_agnostic": self.random() < 0.3,
        }
