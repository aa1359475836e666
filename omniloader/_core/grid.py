"""Grouping batches into steps that all ranks take together, and a rank's share of them."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from omniloader._checks import Array
from omniloader._core.buckets import in_whole_batches
from omniloader._core.plan import Plan, chained
from omniloader._core.planner import Planner
from omniloader._core.seeding import permutation
from omniloader._core.sorting import runs_of, sort_pools


def queues(planner: Planner, plan: Plan) -> dict[int, Array]:
    """Return the served batches that may share a step, by `group_by` key, in their order."""
    keys = _queue_keys(planner, plan)
    order, offsets = runs_of(keys)
    return {int(keys[order[a]]): plan.order[order[a:b]] for a, b in pairwise(offsets.tolist())}


def queue_sizes(planner: Planner, plan: Plan) -> tuple[Array, Array]:
    """Return the rising keys of `queues`, and the number of batches in each."""
    return np.unique(_queue_keys(planner, plan), return_counts=True)


def _queue_keys(planner: Planner, plan: Plan) -> Array:
    if planner.grid.same_group and planner.rules.group_by:
        return planner.rules.group_by.at(plan.indices[plan.offsets[plan.order]])
    return np.zeros(len(plan), np.int64)


def form_steps(
    planner: Planner, plan: Plan, seeds: Callable[[str], int], *, last: bool
) -> tuple[Plan, Plan]:
    """Return `plan` in the order of its steps, and the batches that are left over.

    Before the epoch's `last` batches, an incomplete step is left over for later. After them the
    grid's `tail` decides.
    """
    if not last:
        served, left_over = _steps_so_far(planner, plan)
        return _shuffled(planner, served, seeds), left_over
    parts, grid, seed = [plan], planner.grid, seeds("tail")
    if grid.same_group:
        parts = [plan.serving(queue).joined() for queue in queues(planner, plan).values()]
    kept, spares = [], []
    for part in parts:
        part, spare = _whole_steps(planner, part, seed)
        spares.append(part.serving(part.order[spare]).joined())
        order = np.delete(part.order, spare)
        if planner.balances and len(order):
            order = order[steps_by_cost(planner.costs(part)[order], grid.size)]
        kept.append(part.serving(order))
    return _shuffled(planner, chained(kept), seeds), chained(spares)


def filled_steps(planner: Planner, plan: Plan) -> Plan:
    """Return batches that are too few for a step, repeated until each queue's make one."""
    steps = [np.resize(queue, planner.grid.size) for queue in queues(planner, plan).values()]
    return plan.serving(np.concatenate(steps))


def _steps_so_far(planner: Planner, plan: Plan) -> tuple[Plan, Plan]:
    """Return each queue's whole steps, and the rest.

    Rare keys pile up from window to window, so this has no loop over the keys.
    """
    if planner.grid.same_group:
        plan = plan.serving(plan.order[runs_of(_queue_keys(planner, plan))[0]]).joined()
    keys = _queue_keys(planner, plan)
    is_served = in_whole_batches(keys, planner.grid.size)
    order = plan.order[is_served]
    if planner.balances:
        order = order[np.lexsort((planner.costs(plan)[order], keys[is_served]))]
    return plan.serving(order), plan.serving(plan.order[~is_served]).joined()


def _whole_steps(planner: Planner, plan: Plan, seed: int) -> tuple[Plan, Array]:
    """Return `plan`, split if need be, and the places in its order that no step has room for."""
    size, tail = planner.grid.size, planner.grid.tail
    excess = len(plan) % size
    if not excess or tail == "uneven":
        return plan, np.arange(0)
    if tail == "drop":
        # At random: by cost or by place, the same samples would go in every epoch.
        return plan, permutation(len(plan), seed)[:excess]
    if len(plan) + size - excess <= planner.leads(plan).sum():
        return _split_to_steps(planner, plan, excess), np.arange(0)
    return plan, sort_pools(plan.sizes)[:excess]


def _split_to_steps(planner: Planner, plan: Plan, excess: int) -> Plan:
    """Split the costliest batches or, if a `cost` says that ranks wait less, the cheapest ones."""
    size = planner.grid.size
    options = [planner.split(plan, size - excess)]
    if planner.limits.pricing.cost and planner.balances:
        rising = plan.order[sort_pools(planner.costs(plan)[plan.order])]
        cheapest, others = (plan.serving(part).joined() for part in np.split(rising, [excess]))
        if planner.leads(cheapest).sum() >= size:
            options.append(chained([planner.split(cheapest, size - excess), others]))
            options.sort(key=lambda each: np.sort(planner.costs(each))[size - 1 :: size].sum())
    return options[0]


def steps_by_cost(costs: Array, size: int) -> Array:
    """Return batches by rising cost, but with an incomplete step of the cheapest last.

    Cutting that order into steps of `size` minimises the sum of the steps' slowest batches.
    """
    return np.roll(sort_pools(costs), -(len(costs) % size))


def _shuffled(planner: Planner, plan: Plan, seeds: Callable[[str], int]) -> Plan:
    """Undo any sorting: shuffle the steps, and the ranks' batches within each."""
    grid = planner.grid
    if not (planner.shuffle and (grid.balance or grid.same_group) and len(plan)):
        return plan
    whole = len(plan) - len(plan) % grid.size
    steps = plan.order[:whole].reshape(-1, grid.size)
    order = np.append(steps[permutation(len(steps), seeds("steps"))], plan.order[whole:])
    return plan.serving(planner.among_ranks(order, seeds("ranks")))


@dataclass(frozen=True)
class Share:
    """One rank's part of every step: `width` consecutive batches, or those joined into one."""

    num_replicas: int = 1
    rank: int = 0
    width: int = 1
    concatenate: bool = False

    @property
    def per_step(self) -> int:
        """The number of batches that the rank serves in a whole step."""
        return 1 if self.concatenate else self.width

    def of(self, plan: Plan) -> Plan:
        firsts = np.arange(self.rank * self.width, len(plan), self.num_replicas * self.width)
        slots = (firsts[:, None] + np.arange(self.width)).ravel()
        share = plan.serving(plan.order[slots[slots < len(plan)]])
        return share.joined(self.width) if self.concatenate else share

    def count(self, total: int) -> int:
        """Return how many batches the rank serves of a plan that has `total`."""
        steps, excess = divmod(total, self.num_replicas * self.width)
        return steps * self.per_step + min(max(excess - self.rank * self.width, 0), self.per_step)
