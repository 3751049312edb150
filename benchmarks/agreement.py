"""The check that two implementations did the same job.

fastdet's backends must agree to rounding. Other libraries get `PEER_SLACK`, for their known differences: they round
an IoU or a softmax differently, order ties differently, and resolve two truths that want one prior differently.
"""

import torch

PEER_SLACK = 0.01  # the share of kept boxes, matches or detections that may differ


def _share_of_detections_missing(got, wanted):
    if len(wanted["scores"]) == 0 or len(got["scores"]) == 0:
        return float(len(got["scores"]) != len(wanted["scores"]))
    rows = [torch.cat([d["boxes"], d["scores"][:, None], d["labels"][:, None]], dim=1).double() for d in (got, wanted)]
    same = torch.isclose(rows[0][:, None], rows[1], rtol=1e-4, atol=1e-4).all(2)
    return 1 - min(int(same.any(0).sum()), int(same.any(1).sum())) / max(same.shape)


def _relative_error(got, wanted):
    return float(torch.linalg.vector_norm(got - wanted) / torch.linalg.vector_norm(wanted).clamp(min=1e-30))


def assert_agree(got, wanted, slack):
    """For lists of detections, tuples of a loss and its gradients, floats, and masks or matches."""
    if isinstance(wanted, list):
        missing = [_share_of_detections_missing(*pair) for pair in zip(got, wanted, strict=True)]
        assert sum(missing) / len(missing) <= max(slack, 0.001)  # a score may round to either side of another's
    elif isinstance(wanted, tuple):
        for ours, theirs in zip(wanted, got, strict=True):
            rounding = 1e-2 if ours.element_size() == 2 else 1e-4
            # A share of a gradient's rows that differ shows as about its square root.
            allowed = slack**0.5 if ours.dim() > 1 else slack
            assert _relative_error(theirs.to(ours.dtype), ours) <= max(allowed, rounding)
    elif wanted.is_floating_point():
        torch.testing.assert_close(got.to(wanted.dtype), wanted, rtol=1e-4, atol=1e-4)
    elif not slack:
        assert torch.equal(got, wanted)
    else:
        chosen = wanted if wanted.dtype is torch.bool else wanted >= 0
        assert (got != wanted).sum() <= slack * chosen.sum()
