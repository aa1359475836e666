"""Sharing items among bins so that the costliest bin costs little."""

import heapq

import numpy as np

from omniloader._checks import Array

_ROUNDS = 4
_EVEN_ENOUGH = 1.001


def longest_first(costs: Array, bins: int, seats: int | None = None) -> Array:
    """Give each item, the costliest first, to the cheapest bin that has fewer than `seats`."""
    order, seats = np.argsort(-costs, kind="stable"), seats or len(costs)
    heap, chosen = [(0.0, 0, number) for number in range(bins)], []
    for cost in costs[order].tolist():
        total, taken, number = heap[0]
        chosen.append(number)
        heapq.heapreplace(heap, (total + cost if taken + 1 < seats else np.inf, taken + 1, number))
    bin_of = np.empty(len(costs), np.int64)
    bin_of[order] = chosen
    return bin_of


def even_out(costs: Array, bins: int, seats: int | None = None) -> Array:
    """Return each item's bin: `longest_first`, improved by swaps."""
    bin_of = longest_first(costs, bins, seats)
    if len(costs) <= bins:
        return bin_of
    mean = costs.sum() / bins
    enough = max(_EVEN_ENOUGH * mean, costs.max(), np.ceil(mean) if costs.dtype.kind == "i" else 0)
    for turn in range(_ROUNDS):
        totals = np.bincount(bin_of, costs)
        if totals.max() <= enough:
            break
        # The dearest bin meets the cheapest, and so on inwards. Each round turns the partners on.
        rising = np.argsort(totals, kind="stable")
        partner, half = np.arange(bins), bins // 2
        partner[rising[: -half - 1 : -1]] = rising[(np.arange(half) + turn) % half]
        _swap(costs, bin_of, partner, totals)
    return bin_of


def _swap(costs: Array, bin_of: Array, partner: Array, totals: Array) -> None:
    """Let each bin swap with its cheaper partner the two items that best halve their gap."""
    span, other = 4 * totals.max(), partner[bin_of]  # the span keeps the bins' keys apart
    keys, gaps = bin_of * span + costs, totals[bin_of] - totals[other]
    order = np.argsort(keys, kind="stable")
    keys = keys[order]
    match = order[np.searchsorted((keys[1:] + keys[:-1]) / 2, other * span + costs - gaps / 2)]
    moved = costs - costs[match]
    gains = moved * (gaps - moved)
    best = np.lexsort((gains, bin_of))[np.cumsum(np.bincount(bin_of)) - 1]
    best = best[gains[best] > 0]
    bin_of[match[best]], bin_of[best] = bin_of[best], other[best]
