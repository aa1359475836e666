"""The fewest batches whose padded size and cost stay within their limits."""

from itertools import pairwise
from math import isqrt

import numpy as np

from omniloader._checks import Array
from omniloader._core.limits import Limits
from omniloader._core.plan import each_part, even_offsets
from omniloader._core.sorting import sort_pools, tile


def cut_budgets(room: Array, limits: Limits, pool_size: int | None) -> tuple[Array, Array]:
    """Return the order and offsets of the fewest batches in each pool.

    A batch fits exactly when no member's capacity is below its size. So the sample of least
    capacity takes as many of the next tightest as it may, and no other choice leaves an easier
    rest. Only a pool's last batch is then short, which keeps the shapes few.
    """
    pools = even_offsets(len(room), pool_size)
    if couples_fields(room, limits):
        return each_part(pools, lambda pool: _cut_coupled(room[pool], limits))
    capacity = limits.capacities(room, len(room))
    if room.ndim == 1:
        order = sort_pools(room, pool_size)
    else:
        order = sort_pools(room.sum(axis=1), pool_size)
        order = order[sort_pools(capacity.max() - capacity[order], pool_size)]

    ends = []
    for start, end in reversed(list(pairwise(pools.tolist()))):
        while end > start:
            ends.append(end)
            end -= capacity.item(order.item(end - 1))
    offsets = np.array([0, *reversed(ends)])

    if room.ndim == 2:
        # Neighbouring batches of one size can trade any samples and still fit.
        resized = np.flatnonzero(np.diff(offsets, 2)) + 1
        groups = np.union1d(resized, np.searchsorted(offsets, pools))
        order = order[tile(room[order], offsets, groups)]
    return order, offsets


def couples_fields(room: Array, limits: Limits) -> bool:
    """Say whether a batch can cost more for each sample than any of its members would alone."""
    return room.ndim == 2 and limits.max_cost is not None


def _cut_coupled(room: Array, limits: Limits) -> tuple[Array, Array]:
    """Cut greedily in several orders, and keep the one that needs the fewest batches."""
    capacity = limits.capacities(room, len(room))

    def cut(order: Array) -> tuple[Array, Array]:
        order = order[::-1]
        return order, _greedy_offsets(room[order], capacity[order], limits)

    cuts = [cut(sort_pools(keys)) for keys in (*room.T, limits.pricing.of_samples(room))]
    # Strips of the first field, each sorted by the others, keep a batch close in every field.
    by_first, offsets = cuts[0]
    strip = -(-len(room) // isqrt(len(offsets)))
    cuts.append(cut(by_first[sort_pools(room[by_first, 1:].sum(axis=1), strip)]))
    return min(cuts, key=lambda each: len(each[1]))


def _greedy_offsets(room: Array, capacity: Array, limits: Limits) -> Array:
    """Return the offsets of batches that each take as many of the next samples as fit."""
    offsets, counts = [0], np.arange(1, capacity.max() + 1)
    cost = limits.pricing.cost or limits.pricing.of_samples  # unchecked here, for speed
    while (start := offsets[-1]) < len(room):
        span = slice(start, start + capacity.item(start))
        longest = np.maximum.accumulate(room[span])
        sizes = counts[: len(longest)]
        fits = sizes * np.asarray(cost(longest)) <= limits.max_cost
        if limits.max_tokens is not None:
            fits &= sizes <= np.minimum.accumulate(capacity[span])
        offsets.append(start + max(1, int(np.count_nonzero(fits))))
    return np.array(offsets)
