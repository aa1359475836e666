"""From a window of pieces to batches, and from batches to steps."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import TypeVar

import numpy as np

from omniloader._checks import Array
from omniloader._core.cutting import cut_samples
from omniloader._core.limits import Limits
from omniloader._core.plan import offsets_of
from omniloader._core.policies import Buckets, Policy, limits_of
from omniloader._core.seeding import permutation
from omniloader._core.splitting import split_costliest
from omniloader.streaming._fitting import Batch, Piece, as_array

T = TypeVar("T")


def shuffled(items: Sequence[T], seed: int | None) -> list[T]:
    order = range(len(items)) if seed is None else permutation(len(items), seed).tolist()
    return [items[i] for i in order]


def cut_window(
    waited: list[Piece], fresh: list[Piece], policy: Policy, is_last: bool
) -> tuple[list[Batch], list[Piece]]:
    """Return a window's batches, and the pieces that wait for the next or, after the last, drop.

    No piece waits twice, so a rare key is not held back for ever.
    """
    if isinstance(policy, Buckets):
        keeps_all = is_last and not policy.drop_last
        forced = 0 if is_last else len(waited)
        size = 1 if keeps_all else policy.batch_size
        pool, waiting = _without_remainders(waited + fresh, size, forced)
        return _batches(pool, *_cut(pool, policy)[1:]), waiting

    pool = waited + fresh
    lengths, order, offsets = _cut(pool, policy)
    batches = _batches(pool, order, offsets)
    if is_last or not batches:
        return batches, []
    limits = limits_of(policy)
    fullness = limits.fullness(limits.room(lengths[order]), offsets)
    least_full = {batches[i][0].key: i for i in np.argsort(-fullness, kind="stable").tolist()}
    is_fresh = np.minimum.reduceat(order, offsets[:-1]) >= len(waited)
    waits = {i for i in least_full.values() if fullness[i] < 1 and is_fresh[i]}
    waiting = [piece for i in sorted(waits) for piece in batches[i]]
    return [batch for i, batch in enumerate(batches) if i not in waits], waiting


def _without_remainders(pool: list[Piece], size: int, forced: int) -> tuple[Batch, list[Piece]]:
    """Take the last pieces of each key out, so that the others make whole batches of `size`.

    Choosing them before the cut keeps it from always being the longest samples that wait or drop.
    A key that cannot fill one batch stays if it is among the first `forced` pieces.
    """
    counts = Counter([piece.key for piece in pool])
    stay = {piece.key for piece in pool[:forced] if counts[piece.key] < size}
    room = {key: count if key in stay else count - count % size for key, count in counts.items()}
    kept: list[Piece] = []
    taken: list[Piece] = []
    for piece in pool:
        room[piece.key] -= 1
        (kept if room[piece.key] >= 0 else taken).append(piece)
    return kept, taken


def _cut(pool: list[Piece], policy: Policy) -> tuple[Array, Array, Array]:
    lengths = as_array([piece.length for piece in pool])
    if not pool:
        return lengths, np.arange(0), np.arange(1)
    # Nothing is left to skip, but this also refuses a falling cost and a length without a tier.
    limits_of(policy).skipped(lengths, np.array([piece.position for piece in pool]))
    codes: dict[object, int] = {}
    keys = [codes.setdefault(piece.key, len(codes)) for piece in pool]
    group_by = np.array(keys) if len(codes) > 1 else None
    return lengths, *cut_samples(policy, lengths, group_by=group_by)


def _batches(pool: list[Piece], order: Array, offsets: Array) -> list[Batch]:
    pieces = [pool[i] for i in order.tolist()]
    return [pieces[start:stop] for start, stop in pairwise(offsets.tolist())]


def _laid_out(batches: Sequence[Batch], limits: Limits) -> tuple[Array, Array]:
    room = limits.room(as_array([piece.length for batch in batches for piece in batch]))
    return room, offsets_of([len(batch) for batch in batches])


def costs_of(batches: Sequence[Batch], limits: Limits) -> list[float]:
    return limits.pricing.of_batches(*_laid_out(batches, limits)).tolist() if batches else []


def split_batches(batches: list[Batch], extra: int, limits: Limits) -> list[Batch]:
    """Return the same pieces in `extra` more batches."""
    if not extra:
        return batches
    room, offsets = _laid_out(batches, limits)
    costs = limits.pricing.of_batches(room, offsets)
    offsets, _ = split_costliest(room, offsets, costs, extra, limits.pricing)
    return _batches([piece for batch in batches for piece in batch], np.arange(len(room)), offsets)


def steps_by_cost(costs: Sequence[float], first: int, seed: int | None) -> list[int]:
    """Return the step, from `first` on, at which each batch is served.

    Every step has a random number that all ranks know, and the lower it is, the cheaper the batch.
    So ranks serve batches of like cost together, nearly so even where their rounds do not align.
    """
    places = np.arange(len(costs))
    if seed is not None:
        bits = np.random.PCG64(seed)
        bits.advance(first)
        places = np.argsort(bits.random_raw(len(costs)), kind="stable")
    steps = np.empty_like(places)
    steps[np.argsort(costs, kind="stable")] = first + places
    return steps.tolist()
