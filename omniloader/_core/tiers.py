"""The few lengths to pad to that waste the least."""

import numpy as np

from omniloader._checks import Array
from omniloader._core.plan import offsets_of, ranges


def cheapest_ends(values: Array, counts: Array, tiers: int) -> list[int]:
    """Return where in the rising `values` each tier ends, for the least total padded size."""
    below = offsets_of(counts)
    cost = np.concatenate([[0], below[1:] * values])  # cost[j]: of the first j values
    starts = []
    for _ in range(tiers - 1):
        cost, start = _add_tier(cost, values, below)
        starts.append(start)
    ends = [len(values)]
    for start in reversed(starts):
        ends.append(int(start[ends[-1]]))
    return [end - 1 for end in reversed(ends) if end]


def _add_tier(previous: Array, values: Array, below: Array) -> tuple[Array, Array]:
    """Return each prefix's least cost with one more tier, and where that tier starts.

    The best start never moves left as the end moves right. So the ends are solved from coarse to
    fine, and each looks only between the starts of its two solved neighbours.
    """
    count = len(values)
    cost, start = previous.copy(), np.zeros(count + 1, np.int64)
    for level in reversed(range(count.bit_length())):
        gap = 1 << level
        ends = np.arange(gap, count + 1, 2 * gap)
        low = start[ends - gap]
        high = np.where(ends + gap <= count, start[np.minimum(ends + gap, count)], count)
        sizes = np.minimum(high, ends - 1) - low + 1
        tried, firsts = ranges(low, sizes), offsets_of(sizes)[:-1]
        members = np.repeat(below[ends], sizes) - below[tried]
        options = previous[tried] + members * np.repeat(values[ends - 1], sizes)
        cost[ends] = np.minimum.reduceat(options, firsts)
        best = np.flatnonzero(options == np.repeat(cost[ends], sizes))
        start[ends] = tried[best[np.searchsorted(best, firsts)]]
    return cost, start
