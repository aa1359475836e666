"""More batches out of the same samples, for a fixed count or for equal ranks."""

import heapq

import numpy as np

from omniloader._checks import Array
from omniloader._core.costs import Pricing


def split_costliest(
    room: Array, offsets: Array, extra: int, pricing: Pricing, may_lead: Array | None = None
) -> Array:
    """Return the offsets after splitting the costliest batch in two, `extra` times.

    `room` is in plan order. `may_lead` marks the samples that may come first in a batch, by
    default all. They must be at least as many as the batches wanted.
    """
    if not extra:
        return offsets
    costs = pricing.of_batches(room, offsets)
    leads = np.ones(len(room), bool) if may_lead is None else may_lead
    ids = np.flatnonzero(np.add.reduceat(leads, offsets[:-1], dtype=np.int64) > 1)
    if len(ids) > extra:  # only the `extra` costliest can be reached
        ids = ids[costs[ids] >= np.partition(costs[ids], -extra)[-extra]]
        ids = ids[np.argsort(-costs[ids], kind="stable")[:extra]]
    columns = (-costs[ids], offsets[ids], offsets[ids + 1])
    heap = sorted(zip(*(column.tolist() for column in columns), strict=True))
    cuts = []
    for _ in range(extra):
        _, start, stop = heapq.heappop(heap)
        heads = pricing.of_prefixes(room[start : stop - 1])
        tails = pricing.of_prefixes(room[start + 1 : stop][::-1])[::-1]
        allowed = np.flatnonzero(leads[start + 1 : stop])
        best = int(allowed[np.maximum(heads, tails)[allowed].argmin()])
        cut = start + 1 + best
        cuts.append(cut)
        for cost, first, end in ((heads[best], start, cut), (tails[best], cut, stop)):
            if leads[first + 1 : end].any():
                heapq.heappush(heap, (-cost, first, end))
    return np.insert(offsets, np.searchsorted(offsets, sorted(cuts)), sorted(cuts))
