import itertools
import math

import pytest
import torch

import fastdet
from python_tests.ops.assignment.spec import scipy_rows
from python_tests.ops.support import INF, NAN, assert_as_reference, assert_same

HARD_COSTS = {
    "equal": lambda rows, columns: torch.ones(rows, columns),
    "tied": lambda rows, columns: torch.randint(3, (rows, columns)).float(),
    "rank one": lambda rows, columns: torch.rand(rows, 1) * torch.rand(columns),
    "products": lambda rows, columns: torch.arange(float(rows))[:, None] * torch.arange(columns),
    "sums": lambda rows, columns: torch.rand(rows, 1) + torch.rand(columns),
    "favourite rows": lambda rows, columns: 50 * torch.rand(rows, 1) + torch.rand(rows, columns),
    "many scales": lambda rows, columns: (8 * torch.randn(rows, columns)).exp(),
}


def assign(ops, cost, dtype=torch.float32):
    return ops.linear_assignment(torch.tensor([cost], dtype=dtype))[0].tolist()


def chosen_costs(cost, rows):
    """Also checks that the pairing is one to one, and as large as can be."""
    columns = (rows >= 0).nonzero()[:, 0]
    assert len(columns) == len(rows[columns].unique()) == min(cost.shape)
    return cost[rows[columns], columns].tolist()


def badness(costs):
    finite = [cost for cost in costs if math.isfinite(cost)]
    return len(costs) - len(finite), math.fsum(finite)


def test_the_cheapest_entry_need_not_be_used(ops):
    assert assign(ops, [[1, 2], [3, 9]]) == [1, 0]
    assert assign(ops, [[4, 1, 3], [2, 0, 5], [3, 2, 2]]) == [1, 0, 2]


def test_either_side_may_be_the_larger(ops):
    assert assign(ops, [[9, 9], [1, 2], [3, 9]]) == [2, 1]
    assert assign(ops, [[9, 1, 3], [9, 2, 9]]) == [-1, 1, 0]


def test_counts_limit_the_columns_and_so_decide_which_side_is_larger(ops):
    cost = torch.tensor([[5.0, 4, 0], [1, 3, 9]]).expand(6, 2, 3)
    rows = ops.linear_assignment(cost, torch.tensor([-(2**40), 0, 1, 2, 3, 2**40]))
    assert rows.tolist() == [[-1, -1, -1], [-1, -1, -1], [1, -1, -1], [1, 0, -1], [1, -1, 0], [1, -1, 0]]


def test_ties_go_to_a_free_partner_and_then_the_lower_index(ops):
    assert assign(ops, [[1, 1]] * 3) == [0, 1]
    assert assign(ops, [[1, 1, 1]] * 2) == [0, 1, -1]
    assert assign(ops, [[2, 2], [0, 0], [0.0, -0.0], [0, 0]]) == [1, 2]


@pytest.mark.parametrize("bad", [NAN, INF, -INF])
def test_what_is_not_finite_is_a_last_resort(ops, bad):
    assert assign(ops, [[0, 3e38], [3e38, bad]]) == [1, 0]
    assert assign(ops, [[bad] * 2] * 3) == [0, 1]
    # A stand-in such as the largest float would hide the difference between these two.
    assert assign(ops, [[2e-30, 1e-30], [bad, bad]]) == [1, 0]


def test_a_huge_finite_cost_swamps_nothing_unless_it_is_needed(ops):
    assert assign(ops, [[2e-9, 1e-9, NAN], [3e38, 3e38, 3e38], [3e-9, 9e-9, NAN]]) == [2, 0, 1]
    assert assign(ops, [[1e308, -1e308], [2, 1]], torch.float64) == [0, 1]  # both count as not finite


def test_float64_is_not_rounded(ops):
    assert assign(ops, [[1 + 1e-12], [1]], torch.float64) == [1]


def test_no_other_pairing_is_better(ops):
    for shape in [(4, 4), (5, 3), (3, 5)]:
        count = ops.size(100, 3)
        cost = torch.randint(-5, 6, (count, *shape)).float()
        cost[torch.rand(cost.shape) < torch.rand(count, 1, 1)] = NAN
        for matrix, rows in zip(cost, ops.linear_assignment(cost), strict=True):
            lines = (matrix.T if shape[0] > shape[1] else matrix).tolist()
            orders = itertools.permutations(range(max(shape)), min(shape))
            best = min(badness([line[place] for line, place in zip(lines, order, strict=True)]) for order in orders)
            assert badness(chosen_costs(matrix, rows)) == best


@pytest.mark.parametrize("kind", HARD_COSTS)
def test_hard_costs_get_scipys_total_and_the_references_pairs(ops, kind):
    for shape in ops.size([(70, 40), (33, 33), (20, 65)], [(35, 7)]):
        cost = HARD_COSTS[kind](*shape)
        wanted = chosen_costs(cost, scipy_rows(cost, torch.arange(shape[1])))
        got = chosen_costs(cost, ops.linear_assignment(cost[None])[0])
        assert math.fsum(got) == pytest.approx(math.fsum(wanted), rel=1e-12)
        assert_as_reference(ops, "linear_assignment", cost[None])


@pytest.mark.parametrize("side", [1024, 1025])
def test_ties_and_leftovers_across_the_blocks_of_a_gpu(ops, side):
    cost = torch.full((2, side, 4), NAN)
    cost[:, [5, 517, -1], :3] = torch.tensor([[1.0, 1, 1], [1, 1, 1], [0, 0, 2]])
    for matrix in (cost, cost.mT):
        assert_as_reference(ops, "linear_assignment", matrix)


def test_vmap_without_counts():
    cost = torch.randn(3, 2, 6, 4)
    assert_same(torch.vmap(fastdet.ops.linear_assignment)(cost)[1], fastdet.ops.linear_assignment(cost[1]))
