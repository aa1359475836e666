"""Sharing samples that are already in hand among ranks, at equal cost."""

import heapq
import warnings
from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from omniloader._checks import Array, as_lengths, whole_number
from omniloader._core.plan import Plan
from omniloader._core.planner import Planner
from omniloader._core.policies import Policy, check_indexed

_MOST_TRADES = 32
_EVEN_ENOUGH = 1.002


def balance(lengths: ArrayLike, num_replicas: int, policy: Policy) -> list[list[list[int]]]:
    """Share samples among ranks, in equally many micro-batches of nearly equal total cost.

    It is for samples that every rank already has, such as the rollouts of one step. The result
    depends on the arguments alone, so each rank can compute it.

    Args:
        lengths: Each sample's length, of shape `(n,)` or `(n, fields)`.
        num_replicas: The number of ranks.
        policy: Limits each micro-batch, and says what it costs.

    Returns:
        For each rank, its micro-batches, as lists of positions in `lengths`.

    Examples:
        >>> from omniloader import Packs
        >>> balance([7, 5, 4, 3, 3, 2], 2, Packs(8))
        [[[3, 5], [0]], [[1, 4], [2]]]
    """
    count = whole_number("num_replicas", num_replicas)
    planner = Planner(as_lengths(lengths), check_indexed(policy), shuffle=False)
    if planner.drops_last:
        raise ValueError("balance serves every sample, so drop_last=True would have no effect")
    samples = np.flatnonzero(~planner.skipped(np.arange(len(planner.lengths))))
    if skipped := len(planner.lengths) - len(samples):
        warnings.warn(f"skipping {skipped} samples that do not fit {planner.limits}", stacklevel=2)
    if not len(samples):
        return [[] for _ in range(count)]
    best, least = None, np.inf
    for shares in _candidates(planner, samples, count):
        totals = [_total(planner, share) for share in shares]
        if max(totals) < least:
            best, least = shares, max(totals)
        if max(totals) <= _EVEN_ENOUGH * np.mean(totals):
            break
    if best is None:
        raise ValueError(
            f"{len(samples)} samples are too few to give {count} ranks equally many micro-batches "
            f"of {policy!r}"
        )
    return [list(share.batches()) for share in best]


def _candidates(planner: Planner, samples: Array, count: int) -> Iterator[list[Plan]]:
    """Yield ways to share the samples: one by one and then cut, or cut and then batch by batch."""
    costs = planner.limits.pricing.of_samples(planner.room(samples))
    size = planner.full_size
    seats = -(-len(samples) // (count * size)) * size if size else len(samples)
    rank_of = _longest_first(costs, count, seats)

    def cut(rank: int) -> Plan:
        return planner.plan(samples[rank_of == rank], 0)

    shares = [cut(rank) for rank in range(count)]
    for _ in range(_MOST_TRADES):
        most = max(map(len, shares))
        if any(len(share.indices) < most for share in shares):
            break
        even = [
            planner.split(each, most - len(each)) if len(each) < most else each for each in shares
        ]
        yield even
        totals = np.array([_total(planner, share) for share in even])
        traders = _trade(costs, rank_of, totals)
        if not traders:
            break
        for rank in traders:
            shares[rank] = cut(rank)

    plan = planner.plan(samples, 0)
    if len(plan) + -len(plan) % count <= len(samples):
        plan = planner.split(plan, -len(plan) % count)
        costs = planner.costs(plan)
        rank_of = _longest_first(costs, count, len(plan) // count)
        while _trade(costs, rank_of, np.bincount(rank_of, costs)):
            pass
        yield [plan.serving(np.flatnonzero(rank_of == rank)).joined() for rank in range(count)]


def _total(planner: Planner, share: Plan) -> float:
    return float(planner.costs(share).sum())


def _longest_first(costs: Array, count: int, seats: int) -> Array:
    """Give each item, the costliest first, to the least loaded rank that has a seat left."""
    rank_of, loads = np.empty(len(costs), np.int64), [(0.0, 0, rank) for rank in range(count)]
    for item in np.argsort(-costs, kind="stable").tolist():
        load, taken, rank = heapq.heappop(loads)
        rank_of[item] = rank
        if taken + 1 < seats:
            heapq.heappush(loads, (load + costs.item(item), taken + 1, rank))
    return rank_of


def _trade(costs: Array, rank_of: Array, totals: Array) -> tuple[int, ...]:
    """Swap the two items that best even out the slowest and the quickest rank. Return those."""
    slow, quick = int(totals.argmax()), int(totals.argmin())
    gap = totals[slow] - totals[quick]
    given, taken = np.flatnonzero(rank_of == slow), np.flatnonzero(rank_of == quick)
    taken = taken[np.argsort(costs[taken], kind="stable")]
    partners = taken[np.searchsorted(costs[taken], costs[given] - gap / 2).clip(max=len(taken) - 1)]
    misses = np.abs(costs[given] - costs[partners] - gap / 2)
    best = misses.argmin()
    if misses[best] >= gap / 2 * (1 - 1e-9):
        return ()
    rank_of[given[best]], rank_of[partners[best]] = quick, slow
    return slow, quick
