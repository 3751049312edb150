"""The CPU kernels' shortcuts, on inputs that are large or awkward enough to take them."""

import torch

from python_tests.ops.cpu import cpu


def units_in_the_last_place(got, exact):
    return float(((got - exact) / exact).abs().max()) / torch.finfo(got.dtype).eps


def test_exp_and_log_are_accurate_over_their_range(dtype):
    """With these priors and variances, a decoded x2 is exp(w), and an encoded w is log(x2)."""
    powers = torch.linspace(-85, 4, 50_001, dtype=dtype)
    boxes = torch.zeros(len(powers), 4, dtype=dtype)
    priors = boxes + torch.tensor([0, 0, 1, 1])
    boxes[:, 2] = powers
    assert units_in_the_last_place(cpu.decode_boxes(boxes, 2 * priors, (1, 1))[:, 2], powers.double().exp()) < 2
    boxes[:, 2] = torch.cat([powers[::2].exp(), (-powers[1::2]).exp()])
    assert units_in_the_last_place(cpu.encode_boxes(boxes, priors, (1, 1))[:, 2], boxes[:, 2].double().log()) < 2
