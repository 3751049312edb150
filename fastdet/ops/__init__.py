"""Box operators for object detection.

Boxes are `x1, y1, x2, y2` and priors are `cx, cy, w, h`. Ground truth is padded: `boxes [B,G,4]` and int64
`labels [B,G]`, where -1 marks padding. Half precision is computed in float32. Ties go to the lower index.
"""

# One line for each family. Importing it registers its operators.
# ruff: noqa: F403
from fastdet.ops.anchor_matching import *
from fastdet.ops.assignment import *
from fastdet.ops.coding import *
from fastdet.ops.detection import *
from fastdet.ops.focal import *
from fastdet.ops.iou import *
from fastdet.ops.iou_loss import *
from fastdet.ops.matching import *
from fastdet.ops.mining import *
from fastdet.ops.multibox import *
from fastdet.ops.soft_suppression import *
from fastdet.ops.suppression import *
from fastdet.ops.task_aligned import *
from fastdet.ops.yolo import *
