"""More batches out of the same samples, for a fixed count or for equal ranks."""

import heapq

import numpy as np

from omniloader._checks import Array
from omniloader.sampling._planning.plan import field_sum


def split_costliest(
    lengths: Array, offsets: Array, costs: Array, extra: int, packed: bool
) -> tuple[Array, Array]:
    """Return offsets and costs after splitting the costliest batch in two, `extra` times.

    `lengths` are in plan order, and must number at least as many as the batches wanted.
    """
    if not extra:
        return offsets, costs
    ids = np.flatnonzero(np.diff(offsets) > 1)
    if len(ids) > extra:  # only the `extra` costliest can be reached
        ids = ids[costs[ids] >= np.partition(costs[ids], -extra)[-extra]]
        ids = ids[np.argsort(-costs[ids], kind="stable")[:extra]]
    columns = (-costs[ids], offsets[ids], offsets[ids + 1])
    heap = sorted(zip(*(column.tolist() for column in columns), strict=True))
    cuts, new_costs = [], {}
    for _ in range(extra):
        _, start, stop = heapq.heappop(heap)
        heads = _growing_costs(lengths[start : stop - 1], packed)
        tails = _growing_costs(lengths[start + 1 : stop][::-1], packed)[::-1]
        best = int(np.maximum(heads, tails).argmin())
        cut = start + 1 + best
        cuts.append(cut)
        for cost, first, end in ((heads[best], start, cut), (tails[best], cut, stop)):
            new_costs[first] = cost
            if end - first > 1:
                heapq.heappush(heap, (-cost, first, end))
    cuts.sort()
    places = np.searchsorted(offsets, cuts)
    offsets, costs = np.insert(offsets, places, cuts), np.insert(costs, places, 0)
    costs[np.searchsorted(offsets, list(new_costs))] = list(new_costs.values())
    return offsets, costs


def _growing_costs(lengths: Array, packed: bool) -> Array:
    """Return the cost of the first sample, of the first two, and so on."""
    if packed:
        return np.cumsum(lengths)
    return field_sum(np.maximum.accumulate(lengths)) * np.arange(1, len(lengths) + 1)
