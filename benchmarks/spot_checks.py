"""Checks of suppression among more boxes than any peer can handle: a sample must obey the operator's definition."""

import torch

import fastdet

SAMPLED = 100  # of all boxes, and as many again of the kept ones


def _overlaps(boxes, kept):
    """Yields each sampled row, the places in `kept` of the boxes near it, and the reference's IoUs with them."""
    if boxes.shape[1] == 5:
        reach = boxes[:, 2:4].norm(dim=1, keepdim=True) / 2
        fmt, hulls = "cxcywhr", torch.cat([boxes[:, :2] - reach, boxes[:, :2] + reach], dim=1)
    else:
        fmt, hulls = "xyxy", boxes
    left, top, right, bottom = hulls[kept].T.contiguous()
    for row in torch.cat([torch.randperm(len(boxes))[:SAMPLED], kept[torch.randperm(len(kept))[:SAMPLED]]]):
        own = hulls[row]
        near = ((left <= own[2]) & (top <= own[3]) & (right >= own[0]) & (bottom >= own[1])).nonzero()[:, 0]
        with fastdet.use_backend("reference"):
            overlaps = fastdet.ops.box_iou(boxes[row, None], boxes[kept[near]], fmt=fmt)[0]
        yield row, near, overlaps


def greedy(kept, boxes, scores, *groups_and_threshold):
    """A box is kept unless a better kept box of its group overlaps it by more than the threshold."""
    *groups, threshold = groups_and_threshold
    assert (scores[kept].diff() < 0).all()
    for row, near, overlaps in _overlaps(boxes, kept):
        is_rival = scores[kept[near]] > scores[row]
        if groups:
            is_rival &= groups[0][kept[near]] == groups[0][row]
        worst = max(overlaps[is_rival].tolist(), default=0)
        assert (row in kept[near]) == (worst <= threshold) or abs(worst - threshold) < 1e-5


def gaussian_decay(result, boxes, scores, method, sigma=0.5, score_threshold=0.001):
    """A score decays once for each box that is kept before it, and the box is dropped if too little is left."""
    kept, decayed = result
    assert method == "gaussian"
    assert (decayed.diff() <= 0).all()
    for row, near, overlaps in _overlaps(boxes, kept):
        place = near[kept[near] == row]
        earlier = overlaps[near < place] if len(place) else overlaps
        left = scores[row] * (-earlier.square().sum() / sigma).exp()
        if len(place):
            torch.testing.assert_close(decayed[place[0]], left, rtol=1e-4, atol=1e-6)
        else:
            assert left <= 1.0001 * score_threshold
