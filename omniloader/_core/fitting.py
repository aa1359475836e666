"""First fit for padded batches whose samples have rules to keep.

It places units: a unit is one sample, or the samples that must stay together.
"""

from itertools import islice

import numpy as np

from omniloader._checks import Array
from omniloader._core.sorting import runs_of, sort_pools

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
    order = sort_pools(costs.max() - costs)
    order = order[sort_pools(capacity[order])]
    batch_of, opened = np.empty(len(order), np.int64), 0
    if pools[0] < pools[-1]:
        pooled, sizes = order[runs_of(pools[order])[0]], np.diff(runs_of(pools)[1]).tolist()
        batch_of[pooled], free = _first_fit(capacity[pooled], counts[pooled], keys[pooled], sizes)
        # Each pool leaves some batches open. Fitting their units again as one pool closes most.
        order, opened = order[free[batch_of[order]] >= counts.min()], len(free)
    if apart is not None:
        order = order[_in_time(capacity[order], counts[order], apart[order])]
    # A unit that came forward must leave room for longer ones to join it, if any can.
    seats = np.maximum(np.minimum.accumulate(capacity[order][::-1])[::-1], counts[order])
    batch_of[order] = opened + _first_fit(seats, counts[order], keys[order], [len(order)])[0]
    return runs_of(batch_of)


def _in_time(capacity: Array, counts: Array, keys: Array) -> Array:
    """Return an order in which a key's last `k` units come before the last `k` batches.

    Otherwise, a key that is common among the shortest units ends in many small batches.
    """
    by_key, runs = runs_of(keys)
    to_come = np.empty(len(keys))
    to_come[by_key] = np.repeat(runs[1:], np.diff(runs)) - np.arange(len(keys))
    batches_left = np.cumsum((counts / capacity)[::-1])[::-1]
    return np.argsort(-np.maximum(batches_left, to_come * (to_come > 1)), kind="stable")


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
