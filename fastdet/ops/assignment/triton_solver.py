"""One program's solver of an assignment problem, by the search that `reference.py` explains.

A step is one pass over the tasks, and two reductions. Costs come from a function, so nothing holds their matrix.
"""

import torch
import triton.language as tl
from torch import Tensor

from fastdet.ops.assignment import reference
from fastdet.ops.core.triton.launch import device_function

WARPS = 8
TASKS = tl.constexpr(512)
LARGEST_COST = tl.constexpr(reference.LARGEST_COST)
# In place of an agent or a task.
NOBODY, PADDING = tl.constexpr(-1), tl.constexpr(-2)
REAL_ARRAYS, INDEX_ARRAYS = tl.constexpr(3), tl.constexpr(4)
LARGEST_INDEX = tl.constexpr(2**31 - 1)


def allocate_state(like: Tensor, problems: int, rows: int, columns: int) -> tuple[Tensor, Tensor]:
    side = max(rows, columns)
    return (
        like.new_empty(problems * REAL_ARRAYS.value * side, dtype=torch.float64),
        like.new_empty(problems * INDEX_ARRAYS.value * side, dtype=torch.int32),
    )


@device_function
def _relax(cost_of: tl.constexpr, source: tl.tuple, state: tl.tuple, step: tl.tuple) -> tl.tuple:
    """Closes a task, shortens the distances by the paths through its owner, and finds the nearest open task."""
    task_duals, _agent_duals, distances, reached_from, is_closed, _task_of, owners, tasks, rows_are_agents = state
    closing, agent, offset = step
    nearest = tl.full((TASKS,), float("inf"), tl.float64)
    ranks = tl.full((TASKS,), LARGEST_INDEX, tl.int32)
    start = 0
    while start < tasks:
        task = start + tl.arange(0, TASKS)
        inside = task < tasks
        was_seen = inside & (closing != NOBODY)
        owner = tl.load(owners + task, inside, PADDING)
        closed = (tl.load(is_closed + task, was_seen, 0) != 0) | (task == closing)
        before = tl.load(distances + task, was_seen, float("inf"))
        is_open = (owner != PADDING) & ~closed
        row, column = tl.where(rows_are_agents, agent, task), tl.where(rows_are_agents, task, agent)
        cost = cost_of(source, row, column, owner != PADDING).to(tl.float64)
        through = (cost + offset) - tl.load(task_duals + task, inside, 0.0)
        is_shorter = is_open & (tl.abs(cost) <= tl.full((), LARGEST_COST, tl.float64)) & (through < before)
        distance = tl.where(is_shorter, through, before)
        tl.store(distances + task, distance, inside)
        tl.store(reached_from + task, agent, is_shorter)
        tl.store(is_closed + task, closed.to(tl.int32), inside)

        # The sign bit puts free tasks first.
        rank = tl.where(owner == NOBODY, task - LARGEST_INDEX - 1, task)
        is_nearer = is_open & ((distance < nearest) | ((distance == nearest) & (rank < ranks)))
        nearest, ranks = tl.where(is_nearer, distance, nearest), tl.where(is_nearer, rank, ranks)
        start += TASKS
    tl.debug_barrier()
    lowest = tl.min(nearest, 0)
    return lowest, tl.min(tl.where(nearest == lowest, ranks, LARGEST_INDEX), 0) & LARGEST_INDEX


@device_function
def _augment(state: tl.tuple, root: tl.tensor, end: tl.tensor, end_distance: tl.tensor) -> None:
    """Updates the duals, and swaps along the path to `end`. If that task had an owner, the owner goes without."""
    task_duals, agent_duals, distances, reached_from, is_closed, task_of, owners, tasks, _rows_are_agents = state
    start = 0
    while start < tasks:
        task = start + tl.arange(0, TASKS)
        closed = tl.load(is_closed + task, task < tasks, 0) != 0
        slack = tl.maximum(end_distance - tl.load(distances + task, closed, 0.0), 0.0)
        owner = tl.load(owners + task, closed, 0)
        tl.store(task_duals + task, tl.load(task_duals + task, closed, 0.0) - slack, closed)
        tl.store(agent_duals + owner, tl.load(agent_duals + owner, closed, 0.0) + slack, closed)
        start += TASKS
    tl.store(agent_duals + root, end_distance)
    leaver = tl.load(owners + end)
    tl.store(task_of + leaver, NOBODY, leaver != NOBODY)
    while end != NOBODY:
        agent = tl.load(reached_from + end)
        released = tl.load(task_of + agent)
        tl.debug_barrier()  # every thread reads these scalars, and one overwrites them
        tl.store(owners + end, agent)
        tl.store(task_of + agent, end)
        end = released
    tl.debug_barrier()


@device_function
def _add(cost_of: tl.constexpr, source: tl.tuple, state: tl.tuple, root: tl.tensor) -> tl.tensor:
    """Returns whether the search found a free task."""
    _task_duals, agent_duals, _distances, _reached_from, _is_closed, _task_of, owners, _tasks, _rows_are_agents = state
    task, agent, offset = tl.full((), NOBODY, tl.int32), root, tl.full((), 0, tl.float64)
    end, end_distance, lowest_offset = task, offset, offset
    while agent >= 0:
        distance, task = _relax(cost_of, source, state, (task, agent, offset))
        is_reached = distance < float("inf")
        agent = tl.load(owners + task, is_reached, PADDING)
        offset = distance - tl.load(agent_duals + agent, agent >= 0, 0.0)
        is_end = (agent == NOBODY) | (offset < lowest_offset)
        end, end_distance = tl.where(is_end, task, end), tl.where(is_end, distance, end_distance)
        lowest_offset = tl.where(is_end, offset, lowest_offset)
    if end != NOBODY:
        _augment(state, root, end, end_distance)
    return agent == NOBODY


@device_function
def _pair_leftovers(state: tl.tuple, agents: tl.tensor) -> None:
    """The last resort: the agents that went without take the free tasks, in order."""
    _task_duals, _agent_duals, _distances, queue, _is_closed, task_of, owners, tasks, _rows_are_agents = state
    start, queued = 0, 0
    while start < agents:
        agent = start + tl.arange(0, TASKS)
        waits = (tl.load(task_of + agent, agent < agents, PADDING) == NOBODY).to(tl.int32)
        tl.store(queue + queued + tl.cumsum(waits, 0) - 1, agent, waits != 0)
        queued += tl.sum(waits, 0)
        start += TASKS
    tl.debug_barrier()
    start, served = 0, 0
    while start < tasks:
        task = start + tl.arange(0, TASKS)
        is_free = (tl.load(owners + task, task < tasks, PADDING) == NOBODY).to(tl.int32)
        place = served + tl.cumsum(is_free, 0) - 1
        is_taken = (is_free != 0) & (place < queued)
        taker = tl.load(queue + place, is_taken, 0)
        tl.store(owners + task, taker, is_taken)
        tl.store(task_of + taker, task, is_taken)
        served += tl.sum(is_free, 0)
        start += TASKS
    tl.debug_barrier()


@device_function
def solve(
    cost_of: tl.constexpr,
    takes_part: tl.constexpr,
    source: tl.tuple,
    arrays: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
) -> None:
    """Writes each column's row for this program's problem.

    `cost_of(source, row, column, mask)` and `takes_part(source, column, mask)` work on vectors. `arrays` are those of
    `allocate_state`, and the result.
    """
    problem, side = tl.program_id(0).to(tl.int64), tl.maximum(rows, columns).to(tl.int64)
    task_duals, row_of = arrays[0] + problem * REAL_ARRAYS * side, arrays[1] + problem * INDEX_ARRAYS * side
    start, present = 0, 0
    while start < side:
        index = start + tl.arange(0, TASKS)
        is_present = takes_part(source, index, index < columns)
        tl.store(row_of + index, tl.where(is_present, NOBODY, PADDING), index < side)
        tl.store(row_of + side + index, NOBODY, index < side)
        tl.store(task_duals + index, 0.0, index < side)
        present += tl.sum(is_present.to(tl.int32), 0)
        start += TASKS
    tl.debug_barrier()

    rows_are_agents = rows < present
    agents, tasks = tl.where(rows_are_agents, rows, columns), tl.where(rows_are_agents, columns, rows)
    task_of, owners = row_of + tl.where(rows_are_agents, side, 0), row_of + tl.where(rows_are_agents, 0, side)
    agent_duals, distances = task_duals + side, task_duals + 2 * side
    reached_from, is_closed = row_of + 2 * side, row_of + 3 * side
    state = task_duals, agent_duals, distances, reached_from, is_closed, task_of, owners, tasks, rows_are_agents
    root, assigned = tl.full((), 0, tl.int32), 0
    while root < agents:
        if tl.load(task_of + root) != PADDING:
            assigned += _add(cost_of, source, state, root).to(tl.int32)
        root += 1
    if assigned < tl.minimum(rows, present):
        _pair_leftovers(state, agents)

    start = 0
    while start < columns:
        column = start + tl.arange(0, TASKS)
        row = tl.maximum(tl.load(row_of + column, column < columns), NOBODY)
        tl.store(arrays[2] + problem * columns + column, row.to(tl.int64), column < columns)
        start += TASKS
