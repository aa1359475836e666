"""Cutting one step's samples into micro-batches, so that the slowest rank is done soon."""

import warnings
from collections.abc import Iterator
from itertools import pairwise
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from omniloader._checks import Array, as_lengths, whole_number
from omniloader._core.evening import even_out, longest_first
from omniloader._core.plan import Plan, chained, run_numbers
from omniloader._core.planner import Planner
from omniloader._core.policies import Policy, check_indexed, has_own_cut
from omniloader._core.runs import cut_runs
from omniloader._core.sorting import runs_of

Dealt: TypeAlias = tuple[Plan, Array]  # micro-batches, and the rank of each

# What a micro-batch costs besides its samples, as a share of a full one. It is a share because
# lengths have no fixed unit, and a user's limit says how much the hardware takes at once.
# `benchmarks/step_waste.py` times training: 1/16 and 1/8 are equally fast on a CPU, and 1/4 is
# slower. A GPU's fixed cost is higher, so this is the larger of the two.
OVERHEAD = 1 / 8
_ALL = 2**31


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
        [[[0], [3, 5]], [[1], [2, 4]]]
    """
    count = whole_number("num_replicas", num_replicas)
    planner = Planner(as_lengths(lengths), check_indexed(policy), shuffle=False)
    if planner.drops_last:
        raise ValueError("balance serves every sample, so drop_last=True would have no effect")
    samples = np.flatnonzero(~planner.skipped(np.arange(len(planner.lengths))))
    if skipped := len(planner.lengths) - len(samples):
        warnings.warn(f"skipping {skipped} samples that do not fit {planner.limits}", stacklevel=2)
    shares = cut_step(planner, samples, count)
    if not all(len(batch) for share in shares for batch in share):
        raise ValueError(
            f"{len(samples)} samples are too few to give {count} ranks equally many micro-batches "
            f"of {policy!r}"
        )
    return [[batch.tolist() for batch in share] for share in shares]


def cut_step(planner: Planner, indices: Array, num_replicas: int) -> list[list[Array]]:
    """Return each rank's micro-batches of one step's samples, as arrays of dataset indices.

    Every rank gets equally many. One that no sample is left for is empty. The caller has checked
    the samples with `planner.skipped`, and left out those to skip.
    """
    shares: list[list[Array]] = [[] for _ in range(num_replicas)]
    if not len(indices):
        return shares
    is_plain = not (planner.rules or planner.cut or has_own_cut(planner.policy))
    quick = _quick_packs if planner.limits.pricing.packed else _quick_padded
    dealt = quick(planner, indices, num_replicas) if is_plain else None
    plan, rank_of = dealt or _by_any_policy(planner, indices, num_replicas)
    for rank, (start, stop) in zip(rank_of.tolist(), pairwise(plan.offsets.tolist()), strict=True):
        shares[rank].append(plan.indices[start:stop])
    most = max(map(len, shares))
    return [share + [indices[:0]] * (most - len(share)) for share in shares]


def _quick_padded(planner: Planner, indices: Array, ranks: int) -> Dealt | None:
    """Cut the sorted samples into runs. Several fields have no one order to sort by."""
    room = planner.room(indices)
    if room.ndim > 1:
        return None
    order = np.argsort(-room, kind="stable")
    room = room[order]
    prices = planner.limits.pricing.of_samples(room).astype(float)
    capacity = planner.limits.capacities(room, _ALL)
    offsets, rank_of = cut_runs(prices, capacity, ranks, OVERHEAD * (prices * capacity).max())
    return Plan(indices[order], offsets, np.arange(len(rank_of))), rank_of


def _quick_packs(planner: Planner, indices: Array, ranks: int) -> Dealt | None:
    """Share out the samples, and spread each rank's over the fewest packs, if they fit so."""
    room = planner.room(indices)
    loads, limits = planner.limits.loads(room)
    shares = np.minimum(loads / limits, 1)
    members, bounds = runs_of(even_out(planner.limits.pricing.of_samples(room), ranks))
    each = max(1, int(np.ceil(np.add.reduceat(shares[members], bounds[:-1]).max() - 1e-9)))
    pack_of, shares = np.empty(len(indices), np.int64), shares.max(axis=1)
    for rank, (start, stop) in enumerate(pairwise(bounds.tolist())):
        own = members[start:stop]
        packs = longest_first(shares[own], each)
        if np.bincount(packs, shares[own]).max() > 1:
            packs = even_out(shares[own], each)
        pack_of[own] = rank * each + packs
    order, offsets = runs_of(pack_of)
    overfull = (np.add.reduceat(loads[order], offsets[:-1]) > limits).any(axis=1)
    if len(offsets) - 1 < ranks * each or (overfull & (np.diff(offsets) > 1)).any():
        return None
    packs = np.arange(ranks * each)
    return Plan(indices[order], offsets, packs), packs // each


def _by_any_policy(planner: Planner, indices: Array, ranks: int) -> Dealt:
    """Cut by the policy under the rules, and then only split, which can break no limit or rule."""
    whole = planner.cut_whole(indices)
    costs, room = planner.costs(whole), planner.room(whole.indices)
    overhead = OVERHEAD * (costs / planner.limits.fullness(room, whole.offsets).clip(1e-9)).max()

    def time(dealt: Dealt) -> tuple[bool, float]:
        plan, rank_of = dealt
        slowest = np.bincount(rank_of, planner.costs(plan)).max()
        return len(plan) % ranks > 0, slowest + overhead * -(-len(plan) // ranks)

    options = _batches_shared(planner, whole, ranks)
    best = next(options)
    for option in options:
        if time(option) >= time(best):
            break
        best = option
    # Packs have no padding, so sharing out their samples first costs nothing, and is finer.
    is_finer = ranks > 1 and planner.limits.pricing.packed
    other = _samples_shared(planner, indices, ranks) if is_finer else None
    return min(best, other, key=time) if other else best


def _batches_shared(planner: Planner, whole: Plan, ranks: int) -> Iterator[Dealt]:
    """Share out the batches: first as few as can be, then one more for each rank, and so on."""
    units = run_numbers(np.append(np.flatnonzero(planner.leads(whole)), len(whole.indices)))
    if (planner.rules.together or planner.rules.apart) and not planner.limits.pricing.packed:
        # Rules leave a batch unsorted, and then splitting it would save no padding.
        longest = np.zeros(units[-1] + 1)
        np.maximum.at(
            longest, units, planner.limits.pricing.of_samples(planner.room(whole.indices))
        )
        order = np.lexsort((longest[units], run_numbers(whole.offsets)))
        whole = Plan(whole.indices[order], whole.offsets, whole.order)
    fewest, most = len(whole) + -len(whole) % ranks, int(units[-1]) + 1
    for count in range(fewest, max(fewest, most) + 1, ranks):
        whole = planner.split(whole, min(count, most) - len(whole))
        yield whole, even_out(planner.costs(whole), ranks, count // ranks)


def _samples_shared(planner: Planner, indices: Array, ranks: int) -> Dealt | None:
    """Share out the samples, and cut each rank's, unless a rank would have too few to fill up."""
    units = np.arange(len(indices))
    if planner.rules.together:
        units = np.unique(planner.rules.together.at(indices), return_inverse=True)[1]
    prices = planner.limits.pricing.of_samples(planner.room(indices))
    rank_of = even_out(np.bincount(units, prices), ranks)
    shares = [planner.cut_whole(indices[rank_of[units] == rank]) for rank in range(ranks)]
    each = max(map(len, shares))
    if np.bincount(rank_of, minlength=ranks).min() < each:
        return None
    plan = chained([planner.split(share, each - len(share)) for share in shares])
    return plan, np.repeat(np.arange(ranks), each)
