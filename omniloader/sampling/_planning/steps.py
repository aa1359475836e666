"""Grouping an epoch's batches into steps that all ranks take together."""

import numpy as np

from omniloader._checks import Array
from omniloader.sampling._planning.plan import Plan, batch_costs, ranges
from omniloader.sampling._planning.sorting import sort_pools
from omniloader.sampling._planning.splitting import split_costliest
from omniloader.sampling.seeding import _permutation


def whole_steps(
    plan: Plan, lengths: Array, packed: bool, grid: int, tail: str, seed: int
) -> tuple[Plan, Array]:
    """Return `plan` with its tail split or dropped, and the cost of each of its batches.

    `lengths` are those of `plan.indices`.
    """
    costs = batch_costs(lengths, plan.offsets, packed)
    excess = len(plan) % grid
    if not excess or tail == "uneven":
        return plan, costs
    if tail == "drop":
        # At random: by cost or by place, the same samples would go in every epoch.
        return plan.serving(np.delete(plan.order, _permutation(len(plan), seed)[:excess])), costs
    needed = len(plan) + grid - excess
    if needed > len(plan.indices):
        raise ValueError(
            f"whole steps of {grid} need {needed} batches, but the epoch has only "
            f"{len(plan.indices)} samples; use larger batches, tail='drop', or for evaluation "
            "tail='uneven'"
        )
    offsets, costs = split_costliest(lengths, plan.offsets, costs, grid - excess, packed)
    firsts = np.searchsorted(offsets, plan.offsets)
    order = ranges(firsts[plan.order], np.diff(firsts)[plan.order])
    return Plan(plan.indices, offsets, order), costs


def balanced(order: Array, costs: Array, grid: int, seed: int | None) -> Array:
    """Return `order` as steps of `grid` batches of like cost, shuffled if there is a `seed`.

    Cutting the sorted costs minimises the sum of the steps' slowest batches. An incomplete step
    holds the cheapest batches, and comes last.
    """
    order = order[sort_pools(costs[order])]
    excess = len(order) % grid
    steps = order[excess:].reshape(-1, grid)
    if seed is not None:
        steps = steps[_permutation(len(steps), seed)]
    return np.concatenate([steps.ravel(), order[:excess]])


def rank_slots(count: int, grid: int, width: int, rank: int) -> Array:
    """Return the places, among `count` batches, of a rank's `width` batches in each step."""
    slots = (np.arange(0, count, grid)[:, None] + rank * width + np.arange(width)).ravel()
    return slots[slots < count]
