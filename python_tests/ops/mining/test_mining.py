import pytest
import torch

from python_tests.ops.support import INF, NAN, assert_same, reference


@pytest.mark.parametrize(
    ("loss", "positives", "ratio", "mined"),
    [
        ([9, 1, 5, 7, 3, 2], [0], 3, [2, 3, 4]),
        ([9, 1, 5, 7, 3, 2], [], 2, [0, 3]),
        ([9, 1, 5, 7, 3, 2], [0, 1], 3, [2, 3, 4, 5]),
        ([9, 1, 5, 7, 3, 2], [0, 1, 2], 0.9, [3, 4]),
        ([9, 1, 5, 7, 3, 2], [0], 0, []),
        ([9, 1, 5], [1], INF, [0, 2]),
        ([9, 1], [0, 1], 3, []),
        ([4, 4, 4, 4, 4], [1], 2, [0, 2]),
        ([-0.0, 0.0, -0.0, 0.0], [], 3, [0, 1, 2]),
        ([INF, 1, -NAN, NAN, NAN], [3], 2, [2, 4]),
        ([-INF, -INF, -5, -INF], [0], 2, [1, 2]),
    ],
)
def test_hand_computed(ops, dtype, loss, positives, ratio, mined):
    positive = torch.tensor([[index in positives for index in range(len(loss))]])
    got = ops.mine_hard_negatives(torch.tensor([loss], dtype=dtype), positive, ratio)
    assert got[0].nonzero().flatten().tolist() == mined


@pytest.mark.parametrize(("count", "when_slow"), [(8732, 1500), (70_000, 17_000)])
def test_equals_topk(ops, dtype, count, when_slow):
    count = ops.size(count, when_slow)
    loss = torch.stack([torch.randperm(count) for _ in range(3)]).to(dtype) / 64 - 9
    positive = torch.rand(3, count) < torch.tensor([[0.0], [0.01], [0.2]])
    wanted = torch.zeros_like(positive)
    for image in range(3):
        quota = 3 * max(int(positive[image].sum()), 1)
        wanted[image, loss[image].masked_fill(positive[image], -INF).topk(quota).indices] = True
    assert_same(ops.mine_hard_negatives(loss, positive), wanted)


@pytest.mark.parametrize("levels", [1, 3, 200])
def test_many_ties_at_the_cut(ops, dtype, levels):
    shape = (2, ops.size(20_000, 3000))
    loss, positive = 1 + torch.randint(levels, shape).to(dtype) * torch.finfo(dtype).eps, torch.rand(shape) < 0.1
    assert_same(ops.mine_hard_negatives(loss, positive), reference.mine_hard_negatives(loss, positive))
