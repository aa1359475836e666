"""The fewest batches whose padded size stays within a limit."""

from itertools import pairwise

import numpy as np

from omniloader._checks import Array
from omniloader.sampling._planning.plan import even_offsets
from omniloader.sampling._planning.sorting import sort_pools, tile


def capacities(padded: Array, limits: Array, most: int) -> Array:
    """Return the size, 1 to `most`, of the largest batch that each sample can be in."""
    with np.errstate(divide="ignore", over="ignore"):
        count = np.floor(np.minimum(limits / padded, most))
    # A quotient can round either way; the product is what the limit is about.
    count += (count + 1) * padded <= limits
    count -= count * padded > limits
    count = count if count.ndim == 1 else count.min(axis=1)
    return np.clip(count, 1, most).astype(np.int64)


def cut_budgets(
    padded: Array, limits: Array, max_batch_size: int | None, pool_size: int | None
) -> tuple[Array, Array]:
    """Return the order and offsets of the fewest batches in each pool.

    A batch fits exactly when no member's capacity is below its size. So the sample of least
    capacity takes as many of the next tightest as it may, and no other choice leaves an easier
    rest. Only a pool's last batch is then short, which keeps the shapes few.
    """
    most = min(max_batch_size or len(padded), len(padded))
    capacity = capacities(padded, limits, most)
    if padded.ndim == 1:
        order = sort_pools(padded, pool_size)
    else:
        order = sort_pools(padded.sum(axis=1), pool_size)
        order = order[sort_pools(capacity.max() - capacity[order], pool_size)]
    capacity = capacity[order]
    pools = even_offsets(len(padded), pool_size)

    ends = []
    for start, end in reversed(list(pairwise(pools.tolist()))):
        while end > start:
            ends.append(end)
            end -= capacity.item(end - 1)
    offsets = np.array([0, *reversed(ends)])

    if padded.ndim == 2:
        # Neighbouring batches of one size can trade any samples and still fit.
        resized = np.flatnonzero(np.diff(offsets, 2)) + 1
        groups = np.union1d(resized, np.searchsorted(offsets, pools))
        order = order[tile(padded[order], offsets, groups)]
    return order, offsets
