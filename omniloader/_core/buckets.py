"""Batches of a fixed size, cut from sorted pools."""

from collections.abc import Iterator

import numpy as np

from omniloader._checks import Array
from omniloader._core.costs import Pricing
from omniloader._core.plan import even_offsets, field_sum, ranges, widened
from omniloader._core.sorting import narrowed, runs_of, sort_pools, tile
from omniloader._core.spread import spread_offsets


def cut_buckets(
    lengths: Array, batch_size: int, pool_size: int | None, spread: bool, pricing: Pricing
) -> tuple[Array, Array]:
    """Return the order and offsets of `ceil(n / batch_size)` batches with little padding."""
    multiplier = pool_size and pool_size // batch_size
    pool_size = min(pool_size or len(lengths), len(lengths))
    last_pool = (len(lengths) - 1) // pool_size * pool_size

    def cut(order: Array, keys: Array, spread: bool) -> tuple[Array, Array]:
        if len(lengths) % batch_size == 0:
            return order, even_offsets(len(lengths), batch_size)
        method = spread_offsets if spread else single_offsets
        tail = last_pool + method(widened(keys[order[last_pool:]]), batch_size)
        return order, np.concatenate([np.arange(0, last_pool, batch_size), tail])

    if lengths.ndim == 1:
        return cut(sort_pools(lengths, pool_size), lengths, spread)

    lengths = narrowed(lengths)

    # No order is best for several fields. Trying the plain sorts, and no sort, as well as the
    # tiling is what guarantees never to pad more than they do.
    def candidates() -> Iterator[tuple[Array, Array]]:
        offsets = even_offsets(len(lengths), batch_size)
        pools = even_offsets(len(offsets) - 1, multiplier)
        yield cut(tile(lengths, offsets, pools), lengths, spread=False)
        for keys in (*lengths.T, lengths.max(axis=1)):
            order = sort_pools(keys, pool_size)
            yield cut(order, lengths, spread=False)
            if spread:
                yield cut(order, keys, spread=True)
        yield np.arange(len(lengths)), offsets

    def cost(plan: tuple[Array, Array]) -> float:
        return pricing.of_batches(lengths.take(plan[0], axis=0), plan[1]).sum().item()

    return min(candidates(), key=cost)


def in_whole_batches(groups: Array, size: int) -> Array:
    """Return which samples are, in their group, among the first that fill whole batches of `size`.

    Choose them before sorting by length, or the longest would be left over in every epoch.
    """
    members, offsets = runs_of(groups)
    counts = np.diff(offsets)
    kept = np.zeros(len(groups), bool)
    kept[members[ranges(offsets[:-1], counts - counts % size)]] = True
    return kept


def single_offsets(lengths: Array, batch_size: int) -> Array:
    """Return offsets of full batches and one short one, placed where it saves most padding."""
    full, short = divmod(len(lengths), batch_size)
    slots = np.arange(full + 1) * batch_size

    def longest(offsets: Array) -> Array:
        return field_sum(np.maximum.reduceat(lengths, offsets))

    before = longest(slots)[:-1]  # full batches that precede the short one
    after = longest(slots[:-1] + short)  # full batches that follow it
    alone = longest(np.column_stack([slots, slots + short]).ravel()[:-1])[::2]
    # Summing differences, not costs, keeps ties exact for floats.
    moves = batch_size * (before - after) + short * np.diff(alone)
    costs = np.concatenate([[0], np.cumsum(moves)])
    place = full - int(costs[::-1].argmin())
    return np.concatenate([slots[: place + 1], slots[place:] + short])
