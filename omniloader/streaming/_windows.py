"""From a window of pieces to batches, and from batches to steps."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from omniloader._checks import Array
from omniloader._core.cutting import cut_samples
from omniloader._core.limits import Limits
from omniloader._core.plan import ranges
from omniloader._core.policies import Buckets, Policy, limits_of
from omniloader._core.seeding import permutation
from omniloader._core.sorting import runs_of
from omniloader._core.splitting import split_costliest
from omniloader.streaming._tables import NO_BATCHES, NO_PIECES, Batches, Pieces

T = TypeVar("T", Pieces, Batches)


def shuffled(items: T, seed: int | None) -> T:
    return items if seed is None else items[permutation(len(items), seed)]


def cut_window(
    waited: Pieces, fresh: Pieces, policy: Policy, is_last: bool
) -> tuple[Batches, Pieces]:
    """Return a window's batches, and the pieces that are left over.

    Those wait for the next window, or are dropped after the last. No piece waits twice, so a rare
    `group_by` key is not held back for ever.
    """
    pool = Pieces.joined([waited, fresh])
    groups = _numbered(pool.keys)
    if isinstance(policy, Buckets) and (policy.drop_last or not is_last):
        stays = _in_whole_batches(groups, policy.batch_size, 0 if is_last else len(waited))
        batches, _ = _cut(pool[np.flatnonzero(stays)], groups[stays], policy)
        return batches, pool[np.flatnonzero(~stays)]

    batches, order = _cut(pool, groups, policy)
    if is_last or not batches:
        return batches, NO_PIECES
    limits, starts = limits_of(policy), batches.offsets[:-1]
    fullness = limits.fullness(limits.room(batches.pieces.lengths), batches.offsets)
    by_fullness = np.argsort(fullness, kind="stable")
    least_full = by_fullness[np.unique(groups[order[starts[by_fullness]]], return_index=True)[1]]
    waits = np.isin(np.arange(len(batches)), least_full) & (fullness < 1)
    waits &= np.minimum.reduceat(order, starts) >= len(waited)
    return batches[~waits], batches[waits].pieces


def _numbered(keys: Array) -> Array:
    """Return a number for each key, counting up in the order in which they first appear."""
    numbers = {key: number for number, key in enumerate(dict.fromkeys(keys.tolist()))}
    if len(numbers) < 2:
        return np.zeros(len(keys), np.int64)
    return np.array([numbers[key] for key in keys.tolist()])


def _in_whole_batches(groups: Array, size: int, forced: int) -> Array:
    """Return which pieces to batch now: of each group, as many as fill whole batches of `size`.

    They are chosen before sorting by length, or the longest would always be the ones left over.
    A group too small for one batch is batched anyway if it has one of the first `forced` pieces.
    """
    members, offsets = runs_of(groups)
    starts, counts = offsets[:-1], np.diff(offsets)
    must_stay = (counts < size) & (members[starts] < forced)
    stays = np.zeros(len(groups), bool)
    stays[members[ranges(starts, np.where(must_stay, counts, counts - counts % size))]] = True
    return stays


def _cut(pool: Pieces, groups: Array, policy: Policy) -> tuple[Batches, Array]:
    """Return the policy's batches, and where in `pool` their pieces were."""
    if not pool:
        return NO_BATCHES, np.arange(0)
    lengths = pool.lengths
    # Nothing is left to skip, but this also refuses a falling cost and a length without a tier.
    limits_of(policy).skipped(lengths, pool.names["position"])
    order, offsets = cut_samples(policy, lengths, group_by=groups if groups.any() else None)
    return Batches(pool[order], offsets), order


def costs_of(batches: Batches, limits: Limits) -> Array:
    if not batches:
        return np.zeros(0)
    return limits.pricing.of_batches(limits.room(batches.pieces.lengths), batches.offsets)


def split_batches(batches: Batches, extra: int, limits: Limits) -> Batches:
    """Return the same pieces in `extra` more batches."""
    if not extra:
        return batches
    room, costs = limits.room(batches.pieces.lengths), costs_of(batches, limits)
    offsets, _ = split_costliest(room, batches.offsets, costs, extra, limits.pricing)
    return Batches(batches.pieces, offsets)


def steps_by_cost(lots: Sequence[Array], first: int, seed: int | None) -> list[Array]:
    """Return the step, from `first` on, of each batch. `lots` has the batches' costs by sender.

    All ranks draw the same random number for a step, and a lower number gets a cheaper batch. So
    ranks serve batches of similar cost together, roughly even without a process group.
    """
    costs = np.concatenate(lots)
    places = np.arange(len(costs))
    if seed is not None:
        bits = np.random.PCG64(seed)
        bits.advance(first)
        places = np.argsort(bits.random_raw(len(costs)), kind="stable")
    steps = np.empty_like(places)
    steps[np.argsort(costs, kind="stable")] = first + places
    return np.split(steps, np.cumsum([len(lot) for lot in lots[:-1]], dtype=np.int64))
