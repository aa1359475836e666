"""First fit for padded batches whose samples have rules to keep.

It places units: a unit is one sample, or the samples that must stay together.
"""

from itertools import islice

import numpy as np

from omniloader._checks import Array
from omniloader._core.plan import run_numbers
from omniloader._core.sorting import narrowed, runs_of, sort_pools

_LOOK_BACK = 8  # a batch too full for a unit stays open until so many newer ones exist


def fit_units(
    costs: Array, capacity: Array, counts: Array, apart: Array | None, pools: Array
) -> tuple[Array, Array]:
    """Return the order and offsets of batches of units.

    Args:
        costs: What one padded sample of each unit costs.
        capacity: The most samples that a batch with each unit may hold.
        counts: The number of samples in each unit.
        apart: Small integer keys, of which a batch holds each at most once.
        pools: The rising pool number of each unit.
    """
    keys = np.arange(len(costs)) if apart is None else apart
    batch_of = np.empty(len(costs), np.int64)

    def fit(order: Array, bounds: Array, opened: int) -> Array:
        """Place the units of each pool between two `bounds`, and return the batches' free seats."""
        seats = capacity[order]
        if apart is not None and len(order):
            moved = _in_time(seats, counts[order], apart[order], bounds)
            order, seats = order[moved], seats[moved]
            # A unit that came forward must leave room for longer ones to join it, if any can.
            lift = run_numbers(bounds) * seats.max()
            seats = np.minimum.accumulate((seats + lift)[::-1])[::-1] - lift
        seats = np.maximum(seats, counts[order])
        batches, free = _first_fit(seats, counts[order], keys[order], np.diff(bounds).tolist())
        batch_of[order] = opened + batches
        return free

    order, free = sort_pools(costs.max() - costs), np.arange(0)
    order = order[sort_pools(capacity[order])]
    if pools[0] < pools[-1]:
        by_pool, bounds = runs_of(pools[order])
        free = fit(order[by_pool], bounds, 0)
        # Each pool leaves some batches open. Fitting their units again as one pool closes most.
        order = order[free[batch_of[order]] >= counts.min()]
    fit(order, np.array([0, len(order)]), len(free))
    return runs_of(batch_of)


def _in_time(capacity: Array, counts: Array, keys: Array, bounds: Array) -> Array:
    """Return an order in which a key's last `k` units come before their pool's last `k` batches.

    Otherwise, a key that is common among the shortest units ends in many small batches.
    """
    by_key, runs = runs_of(keys)
    is_last = np.diff(narrowed(run_numbers(bounds))[by_key], append=-1) != 0
    is_last[runs[1:] - 1] = True
    ends = np.flatnonzero(is_last) + 1
    to_come = np.empty(len(keys))
    to_come[by_key] = np.repeat(ends, np.diff(ends, prepend=0)) - np.arange(len(keys))
    # Time is counted in batches, and runs on through the pools.
    time = np.append(0, np.cumsum(counts / capacity))
    opens, closes = (np.repeat(time[at], np.diff(bounds)) for at in (bounds[:-1], bounds[1:]))
    due = closes - to_come * (to_come > 1)
    # If a key cannot be in time anyway, short units that came forward would only get fewer seats.
    too_late = np.logical_or.reduceat(due < opens, bounds[:-1])
    stay = np.repeat(too_late & (capacity[bounds[:-1]] < capacity[bounds[1:] - 1]), np.diff(bounds))
    return np.argsort(np.where(stay, time[:-1], np.clip(due, opens, time[:-1])), kind="stable")


def _first_fit(
    capacity: Array, counts: Array, keys: Array, pool_sizes: list[int]
) -> tuple[Array, Array]:
    """Return each unit's batch, and each batch's free seats. Within a pool, `capacity` rises."""
    after = [0] * (int(keys.max(initial=0)) + 1)  # for each key, the first batch that it may join
    fewest = int(counts.min()) if len(counts) else 1
    batch_of: list[int] = []
    free: list[int] = []
    units = zip(capacity.tolist(), counts.tolist(), keys.tolist(), strict=True)
    for size in pool_sizes:
        first = opened = len(free)
        for seats, count, key in islice(units, size):
            batch = after[key]
            if batch < first:
                batch = first
            while batch < opened and free[batch] < count:
                if batch == first and (free[batch] < fewest or opened - first > _LOOK_BACK):
                    first += 1
                batch += 1
            if batch == opened:
                free.append(seats)
                opened += 1
            free[batch] -= count
            after[key] = batch + 1
            batch_of.append(batch)
    return np.array(batch_of, np.int64), np.array(free, np.int64)
