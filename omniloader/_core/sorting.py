"""Orders that bring similar lengths together. Ties always keep the order they came in."""

from itertools import pairwise

import numpy as np

from omniloader._checks import Array
from omniloader._core.plan import ranges

_TILE_BLOCK = 1 << 13


def narrowed(values: Array) -> Array:
    """Return non-negative `values` in 16 bits if they fit. Those sort several times faster."""
    fits = values.dtype.kind != "f" and values.max(initial=0) < 2**16
    return values.astype(np.uint16, copy=False) if fits else values


def sort_pools(keys: Array, pool_size: int | None = None) -> Array:
    """Return the positions that sort each run of `pool_size` non-negative keys."""
    keys = narrowed(keys)
    if pool_size is None or pool_size >= len(keys):
        return np.argsort(keys, kind="stable")
    order = np.empty(len(keys), np.int64)
    block = max(1, 2**16 // pool_size) * pool_size  # stays in the cache
    whole = len(keys) - len(keys) % pool_size
    for start in range(0, whole, block):
        stop = min(start + block, whole)
        rows = np.argsort(keys[start:stop].reshape(-1, pool_size), axis=1, kind="stable")
        order[start:stop] = (rows + np.arange(start, stop, pool_size)[:, None]).ravel()
    order[whole:] = whole + np.argsort(keys[whole:], kind="stable")
    return order


def runs_of(keys: Array) -> tuple[Array, Array]:
    """Return the order that brings equal integer `keys` together, and the offsets of each run."""
    if len(keys) and keys.min() >= 0 and 2**16 <= keys.max() < 2**32:
        low = sort_pools(keys & 0xFFFF)  # two radix sorts beat one merge sort
        order = low[sort_pools(keys[low] >> 16)]
    else:
        order = np.argsort(keys, kind="stable") if keys.min(initial=0) < 0 else sort_pools(keys)
    return order, run_offsets(keys[order])


def run_offsets(ordered: Array) -> Array:
    """Return the offsets of each run of equal values."""
    changes = np.flatnonzero(ordered[1:] != ordered[:-1]) + 1
    return np.concatenate([[0], changes, [len(ordered)]]) if len(ordered) else np.arange(1)


def tile(lengths: Array, offsets: Array, groups: Array) -> Array:
    """Return an order that makes batches compact in every field of `lengths` at once.

    Samples move only within a group, a run of batches that `groups` delimits. As in a k-d tree,
    each group is halved along its most varied field, until it is a single batch.
    """
    # A block of groups stays in the cache through all its halvings.
    blocks = runs_of(offsets[groups[:-1]] // _TILE_BLOCK)[1]
    orders = [np.arange(0)]
    for first, stop in pairwise(blocks.tolist()):
        batches = groups[first : stop + 1]
        bounds = offsets[batches[0] : batches[-1] + 1]
        part = lengths[bounds[0] : bounds[-1]]
        orders.append(bounds[0] + _halved(part, bounds - bounds[0], batches - batches[0]))
    return np.concatenate(orders)


def _halved(lengths: Array, offsets: Array, groups: Array) -> Array:
    order, floats = np.arange(len(lengths)), lengths.astype(float)
    first, stop = groups[:-1], groups[1:]
    while (wide := stop - first > 1).any():
        first, stop = first[wide], stop[wide]
        sizes = offsets[stop] - offsets[first]
        places, starts = ranges(offsets[first], sizes), np.cumsum(sizes) - sizes
        members = order[places]
        values = floats.take(members, axis=0)
        values -= np.repeat(np.add.reduceat(values, starts) / sizes[:, None], sizes, axis=0)
        spreads = np.add.reduceat(np.abs(values, out=values), starts)
        by_key = sort_pools(lengths[members, np.repeat(spreads.argmax(axis=1), sizes)])
        by_group = sort_pools(np.repeat(np.arange(len(sizes)), sizes)[by_key])
        order[places] = members[by_key[by_group]]
        middle = (first + stop) // 2
        first, stop = np.concatenate([first, middle]), np.concatenate([middle, stop])
    return order
