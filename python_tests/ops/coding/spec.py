import torch
from torchvision.models.detection._utils import BoxCoder
from torchvision.ops import box_convert

from python_tests.ops.random_cases import SPECIAL
from python_tests.ops.specs import Spec, call
from python_tests.ops.support import clustered_boxes, random_boxes, random_priors, to_priors

CODER = BoxCoder((10.0, 10.0, 5.0, 5.0))


def by_torchvision(code):
    return lambda values, priors: torch.stack([code(image, box_convert(priors, "cxcywh", "xyxy")) for image in values])


def random_encoding(case):
    boxes = case.boxes(case.size(4), case.size(400))
    return call(boxes, to_priors(case.boxes(boxes.shape[1])))


def random_decoding(case):
    offsets = case.spoil(torch.randn(case.size(4), case.size(400), 4), SPECIAL[:5])
    return call(offsets, to_priors(clustered_boxes(offsets.shape[1], 9)))


SHARED = {"differentiable": 2, "twice_differentiable": True, "onnx": True}
SPECS = {
    "encode_boxes": Spec(
        example=lambda size: call(random_boxes(size.batch, size.rows), random_priors(size.rows)),
        random=random_encoding,
        oracle=by_torchvision(CODER.encode_single),
        free_axes={"boxes": [0]},
        bad_values=[("variances", (0.1, 0), ValueError)],
        **SHARED,
    ),
    "decode_boxes": Spec(
        example=lambda size: call(torch.randn(size.batch, size.rows, 4), random_priors(size.rows)),
        random=random_decoding,
        oracle=by_torchvision(CODER.decode_single),
        free_axes={"offsets": [0]},
        bad_values=[("variances", value, TypeError) for value in (torch.tensor(0.1), {0.1, 0.2}, 0.1)],
        **SHARED,
    ),
}
