"""Linear assignment by shortest augmenting paths, and DETR's costs.

The smaller side are the agents, and the larger the tasks. Each has a dual, such that no cost is below the sum of its
agent's and its task's, and an assigned pair's equals it. The agents join one at a time. Dijkstra's search over the
costs less the duals finds the cheapest path to a free task: root -> task -> its owner -> another task -> ...

A cost that is not usable is a missing edge, not a large number, so it cannot swamp the others. If no free task can be
reached, one agent on the search's tree has to go without: the one whose leaving saves most. Those agents get the
tasks that are left at the end. All kernels do the same float64 additions in the same order, and so break ties alike.
"""

import math

import torch
from torch import Tensor

from fastdet.ops.core.geometry import corners, is_bad_label
from fastdet.ops.core.iou_variants import GENERALIZED, IouPair

# No sum of costs up to this size can overflow.
LARGEST_COST = 1e280
FOCAL_EPSILON = 1e-8


class _Solver:
    def __init__(self, cost: Tensor) -> None:
        """From float64 `cost [agents, tasks]`."""
        self.cost = cost.where(cost.abs() <= LARGEST_COST, math.inf)
        agents, tasks = cost.shape
        self.agent_duals, self.task_duals = cost.new_zeros(agents), cost.new_zeros(tasks)
        self.task_of, self.owners = cost.new_full((agents,), -1).long(), cost.new_full((tasks,), -1).long()
        for root in range(agents):
            self._add(root)
        left_out = (self.task_of < 0).nonzero()[:, 0]
        free = (self.owners < 0).nonzero()[: len(left_out), 0]
        self.task_of[left_out], self.owners[free] = free, left_out

    def _add(self, root: int) -> None:
        distances = torch.full_like(self.task_duals, math.inf)
        reached_from, is_free = torch.full_like(self.owners, root), self.owners < 0
        is_open = torch.ones_like(is_free)
        # An agent's offset is by how much the total changes if the path ends with that agent going without.
        agent, offset, end, lowest_offset = root, 0.0, -1, 0.0
        while True:
            through = (self.cost[agent] + offset) - self.task_duals
            is_shorter = is_open & (through < distances)
            distances = through.where(is_shorter, distances)
            reached_from.masked_fill_(is_shorter, agent)
            frontier = distances.where(is_open, math.inf)
            distance = float(frontier.min())
            if distance == math.inf:
                break
            task = int(((frontier == distance) * (1 + is_free)).argmax())
            agent = int(self.owners[task])
            if agent < 0:
                end = task
                break
            is_open[task] = False
            offset = distance - float(self.agent_duals[agent])
            if offset < lowest_offset:
                end, lowest_offset = task, offset
        if end < 0:
            return

        slack = (distances[end] - distances[~is_open]).clamp(min=0)
        self.task_duals[~is_open] -= slack
        self.agent_duals[self.owners[~is_open]] += slack
        self.agent_duals[root] = distances[end]
        if not is_free[end]:
            self.task_of[self.owners[end]] = -1
        while end >= 0:
            agent = int(reached_from[end])
            self.owners[end] = agent
            self.task_of[agent], end = end, int(self.task_of[agent])


def _assign(cost: Tensor, takes_part: Tensor) -> Tensor:
    """Each column's row, from `cost [...,N,M]` and bool `takes_part [...,M]`."""
    rows = torch.full(takes_part.shape, -1, device="cpu")
    if cost.numel() > 0:
        # The search branches on every value, and some devices lack float64.
        problems = cost.cpu().flatten(0, -3), takes_part.cpu().flatten(0, -2), rows.flatten(0, -2)
        for matrix, columns, result in zip(*problems, strict=True):
            own = matrix[:, columns].double()
            result[columns] = _Solver(own).owners if own.shape[0] < own.shape[1] else _Solver(own.T).task_of
    return rows.to(cost.device)


def linear_assignment(cost: Tensor, counts: Tensor | None) -> Tensor:
    batch, _, count = cost.shape
    columns = torch.arange(count, device=cost.device).expand(batch, count)
    return _assign(cost, columns < (count if counts is None else counts[:, None]))


def _class_costs(logits: Tensor, labels: Tensor, focal: bool, alpha: float, gamma: float) -> Tensor:
    """`[...,B,Q,G]`. An extra column of NaN serves the labels that name no class."""
    classes = logits.shape[-1]
    columns = labels.where(~is_bad_label(labels, classes) & (labels >= 0), classes)
    values = torch.nn.functional.pad(logits if focal else logits.softmax(-1), (0, 1), value=math.nan)
    values = values.gather(-1, columns[:, None].expand(*logits.shape[:-1], -1))
    if not focal:
        return -values
    present, absent = values.sigmoid(), (-values).sigmoid()
    as_negative = (1 - alpha) * present.pow(gamma) * (absent + FOCAL_EPSILON).log()
    return as_negative - alpha * absent.pow(gamma) * (present + FOCAL_EPSILON).log()


def _in_both_formats(boxes: Tensor, centred: bool) -> tuple[Tensor, Tensor]:
    """As corners, and as centre and size."""
    first, second = boxes[..., :2], boxes[..., 2:]
    if centred:
        return corners(first, second), boxes
    return boxes, torch.cat([(first + second) / 2, second - first], dim=-1)


def match_queries(
    logits: Tensor,
    predicted: Tensor,
    boxes: Tensor,
    labels: Tensor,
    centred: bool,
    focal: bool,
    class_weight: float,
    l1_weight: float,
    giou_weight: float,
    alpha: float,
    gamma: float,
) -> Tensor:
    query_corners, query_centred = _in_both_formats(predicted[..., None, :], centred)
    truth_corners, truth_centred = _in_both_formats(boxes[:, None], centred)
    l1 = (query_centred - truth_centred).abs().sum(-1)
    giou = IouPair(GENERALIZED, query_corners, truth_corners).value
    classes = _class_costs(logits.to(boxes.dtype), labels, focal, alpha, gamma)
    cost = (l1_weight * l1 + class_weight * classes) - giou_weight * giou
    return _assign(cost, (labels != -1).expand(*logits.shape[:-2], -1))
