"""Sharing samples that are already in hand among ranks, at equal cost."""

import heapq
import warnings
from collections.abc import Iterator
from itertools import chain

import numpy as np
from numpy.typing import ArrayLike

from omniloader._checks import Array, as_lengths, whole_number
from omniloader._core.plan import Plan, run_numbers
from omniloader._core.planner import Planner
from omniloader._core.policies import Budget, Policy, check_indexed, has_own_cut
from omniloader._core.sorting import runs_of

_MOST_TRADES = 32
_EVEN_ENOUGH = 1.002
_WORTH_A_BATCH = 1.01  # to get this even, a budget may give each rank one more micro-batch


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
    # A budget pads least when all samples are cut at once, so it does not try them one by one.
    ways = [_by_batch] if _is_budget(planner) else [_by_sample, _by_batch]
    for shares in chain.from_iterable(way(planner, samples, count) for way in ways):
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


def cut_step(planner: Planner, indices: Array, num_replicas: int) -> list[list[Array]]:
    """Return each rank's micro-batches of one step's samples, as arrays of dataset indices.

    Every rank gets equally many. One that no sample is left for is empty. The caller has checked
    the samples with `planner.skipped`, and left out those to skip.
    """
    if not len(indices):
        return [[] for _ in range(num_replicas)]
    plan = planner.cut_whole(indices)
    each = -(-len(plan) // num_replicas)
    plan = planner.split(plan, min(each * num_replicas, planner.leads(plan).sum()) - len(plan))
    rank_of = _longest_first(planner.costs(plan), num_replicas, each)
    batches = np.split(plan.indices, plan.offsets[1:-1])
    shares = [[batches[b] for b in np.flatnonzero(rank_of == r)] for r in range(num_replicas)]
    return [share + [indices[:0]] * (each - len(share)) for share in shares]


def _by_sample(planner: Planner, samples: Array, count: int) -> Iterator[list[Plan]]:
    """Share out the samples and cut each rank's. Yield that, and again after each trade."""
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


def _by_batch(planner: Planner, samples: Array, count: int) -> Iterator[list[Plan]]:
    """Cut all samples and share out the batches, in as few for each rank as gets them even."""
    whole = planner.plan(samples, 0)
    fewest = len(whole) + -len(whole) % count
    for wanted in (fewest, fewest + count) if _is_budget(planner) else (fewest,):
        if wanted > len(samples):
            return
        plan = planner.split(whole, wanted - len(whole))
        rank_of = _longest_first(planner.costs(plan), count, wanted // count)
        for _ in range(_MOST_TRADES * count):
            costs = planner.costs(plan)
            if _trade(costs, rank_of, np.bincount(rank_of, costs)):
                continue
            if not (_is_budget(planner) and (moved := _move(planner, plan, rank_of))):
                break
            plan = moved
        totals = np.bincount(rank_of, planner.costs(plan))
        is_even = totals.max() <= _WORTH_A_BATCH * totals.mean()
        if is_even or wanted == fewest:
            yield [plan.serving(np.flatnonzero(rank_of == rank)).joined() for rank in range(count)]
        if is_even:
            return


def _is_budget(planner: Planner) -> bool:
    policy = planner.policy
    return isinstance(policy, Budget) and not has_own_cut(policy) and planner.lengths.ndim == 1


def _move(planner: Planner, plan: Plan, rank_of: Array) -> Plan | None:
    """Return `plan` after the slowest rank has given one sample to another's batch, if it helps."""
    room, batch_of, sizes = planner.room(plan.indices), run_numbers(plan.offsets), plan.sizes
    prices, capacity = (
        planner.limits.pricing.of_samples(room),
        planner.limits.capacities(room, len(room)),
    )
    widths = np.maximum.reduceat(prices, plan.offsets[:-1])
    totals = np.bincount(rank_of, sizes * widths)
    slow = totals.argmax()
    given = np.flatnonzero(((rank_of == slow) & (sizes > 1))[batch_of])[:, None]
    seats = np.minimum(np.minimum.reduceat(capacity, plan.offsets[:-1]), capacity[given])
    # For each sample that could go and each batch: what the giver or the taker costs afterwards.
    added = (sizes + 1) * np.maximum(widths, prices[given]) - sizes * widths
    slower = np.maximum(totals[rank_of] + added, totals[slow] - widths[batch_of[given]])
    slower[sizes >= seats] = np.inf
    if slower.min(initial=np.inf) >= totals[slow] or totals[slow] <= _EVEN_ENOUGH * totals.mean():
        return None
    sample, batch = np.unravel_index(slower.argmin(), slower.shape)
    batch_of[given[sample]] = batch
    order, offsets = runs_of(batch_of)
    return Plan(plan.indices[order], offsets, plan.order)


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
