"""A step's padded micro-batches, as runs of its samples sorted from the longest down.

Every function takes the samples' falling `prices`, and their rising `capacity`: the size of the
largest batch that each can lead. A run costs its size times the price of its first sample.
"""

import heapq
from itertools import pairwise

import numpy as np

from omniloader._checks import Array
from omniloader._core.evening import even_out

_REACH = 6  # how far `_nudged` may move a cut
_HALVINGS = 7


def cut_runs(prices: Array, capacity: Array, ranks: int, overhead: float) -> tuple[Array, Array]:
    """Return the offsets of the runs, and the rank of each. A run costs `overhead` besides."""
    offsets = _nudged(prices, capacity, _split(prices, _fewest(capacity), ranks, overhead))
    costs = np.diff(offsets) * prices[offsets[:-1]]
    rank_of = even_out(costs, ranks, -(-len(costs) // ranks))
    if ranks > 1 and len(costs) < len(prices):
        offsets = _levelled(prices, capacity, offsets, rank_of, np.bincount(rank_of, costs))
    return offsets, rank_of


def _fewest(capacity: Array) -> list[int]:
    offsets = [0]
    while (start := offsets[-1]) < len(capacity):
        offsets.append(min(start + capacity.item(start), len(capacity)))
    return offsets


def _split(prices: Array, offsets: list[int], ranks: int, overhead: float) -> Array:
    """Split where that saves most: up to equally many runs a rank, and on while it saves time."""
    heap: list[tuple[float, int, int, int]] = []
    counts = np.arange(len(prices), 0, -1)

    def offer(start: int, stop: int) -> None:
        if stop - start > 1:
            savings = (prices[start] - prices[start + 1 : stop]) * counts[start + 1 - stop :]
            best = int(savings.argmax())
            # Equal lengths have no padding to save, and are halved, the largest run first.
            cut = start + 1 + best if savings[best] else (start + stop) // 2
            heapq.heappush(heap, (-savings.item(best), start - stop, start, cut))

    def take(count: int) -> tuple[list[int], float]:
        cuts, saved = list[int](), 0.0
        while heap and len(cuts) < count:
            loss, minus_size, start, cut = heapq.heappop(heap)
            offer(start, cut)
            offer(cut, start - minus_size)
            cuts.append(cut)
            saved -= loss
        return cuts, saved

    for start, stop in pairwise(offsets):
        offer(start, stop)
    offsets = offsets + take((1 - len(offsets)) % ranks)[0]
    while heap and -heap[0][0] > overhead:
        cuts, saved = take(ranks)
        if len(cuts) < ranks or saved <= ranks * overhead:
            break
        offsets += cuts
    return np.sort(offsets)


def _nudged(prices: Array, capacity: Array, offsets: Array) -> Array:
    """Return the offsets near these that pad least, found by dynamic programming."""
    shifts = np.array(sorted(range(-_REACH, _REACH + 1), key=abs))  # a tie moves nothing
    near = np.minimum(np.maximum(offsets[:, None] + shifts, 1), len(prices) - 1)
    near[0], near[-1] = 0, len(prices)
    starts = near[:-1, None, :]
    sizes = near[1:, :, None] - starts
    costs = np.where((sizes > 0) & (sizes <= capacity[starts]), sizes * prices[starts], np.inf)
    for before, run in pairwise(costs):  # now [run, its end, its start] includes all runs before
        run += np.minimum.reduce(before, axis=1)
    choices = [0]
    for best_start in costs.argmin(axis=2)[::-1].tolist():
        choices.append(best_start[choices[-1]])
    return near[np.arange(len(near)), choices[::-1]]


def _levelled(
    prices: Array, capacity: Array, offsets: Array, rank_of: Array, totals: Array
) -> Array:
    """Resize each rank's last run to fill the rank up to a level, as low as can be found."""
    price, most, ranks = prices.tolist(), capacity.tolist(), rank_of.tolist()
    lasts = {rank: run for run, rank in enumerate(ranks)}
    runs = list(enumerate(zip(ranks, np.diff(offsets).tolist(), strict=True)))

    def filled_to(level: float) -> list[int] | None:
        ends, spent, spare = [0], [0.0] * len(totals), len(price) - len(runs)
        for run, (rank, size) in runs:
            start = ends[-1]
            if lasts[rank] == run:
                size = int((level - spent[rank]) / price[start]) if price[start] else len(price)
            size = min(size, most[start], spare + run + 1 - start)  # leaves a sample for each run
            spent[rank] += size * price[start]
            if size < 1 or spent[rank] > level:
                return None
            ends.append(start + size)
        return ends if ends[-1] == len(price) else None

    low, high = max(float(prices.sum()) / len(totals), price[0]), float(totals.max())
    for _ in range(_HALVINGS if low < high else 0):
        level = (low + high) / 2
        if ends := filled_to(level):
            offsets, high = np.array(ends), level
        else:
            low = level
    return offsets
