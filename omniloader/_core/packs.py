"""Bin packing on the histogram of lengths.

A pattern lists the lengths of one pack, as positions in the falling list of distinct lengths,
and is repeated for as long as the histogram lasts. So the work grows with the number of
distinct lengths, hardly with the number of samples.
"""

import heapq
from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain
from math import inf
from operator import neg
from typing import Any, TypeAlias

import numpy as np

from omniloader._checks import Array
from omniloader._core.plan import offsets_of
from omniloader._core.sorting import run_offsets, runs_of, sort_pools

Patterns: TypeAlias = list[tuple[tuple[int, ...], int]]  # (one pack's lengths, how many packs)

# The exact search stops after so much work, never by the clock: plans must be reproducible.
# A unit of work is about one shift of 2,048 bits.
_WORK_A_SAMPLE = 100
_MOST_WORK = 1_000_000
_LARGEST_EXACT = 1 << 20  # its bit sets are as long as the capacity


def pack_lengths(lengths: Array, capacity: float) -> tuple[Array, Array]:
    """Return the order and offsets of few packs. An oversize sample stays alone."""
    by_length = sort_pools(lengths)
    runs = run_offsets(lengths[by_length])
    values, counts = lengths[by_length[runs[:-1]]], np.diff(runs)
    patterns = pack_histogram(values[::-1].tolist(), counts[::-1].tolist(), capacity)
    seats = chain.from_iterable(pattern * repeats for pattern, repeats in patterns)
    ranks = len(values) - 1 - np.fromiter(seats, np.int32, len(lengths))
    # Samples of one length take that length's seats in the pool's order.
    order = np.empty(len(lengths), np.int64)
    order[runs_of(ranks)[0]] = by_length
    sizes = np.repeat([len(pattern) for pattern, _ in patterns], [n for _, n in patterns])
    return order, offsets_of(sizes)


def pack_histogram(values: list[Any], counts: list[int], capacity: float) -> Patterns:
    """Return the best of best-fit decreasing and, for whole lengths, two ways of exact filling."""
    if not 1 <= capacity <= _LARGEST_EXACT or any(value % 1 for value in values):
        return best_fit(values, counts, capacity)
    return _pack_whole(tuple(map(int, values)), tuple(counts), int(capacity))


@lru_cache(maxsize=1)  # a whole-epoch pool has the same histogram in every epoch
def _pack_whole(values: tuple[int, ...], counts: tuple[int, ...], capacity: int) -> Patterns:
    best = best_fit(values, counts, capacity)
    total = sum(min(value, capacity) * count for value, count in zip(values, counts, strict=True))
    work = min(_WORK_A_SAMPLE * sum(counts), _MOST_WORK)
    # Long samples first saves the short ones for the gaps that only they can fill. Plentiful ones
    # first keeps the last samples varied enough to add up. Each wins on some data.
    for plentiful_first in (False, True):
        if _packs(best) <= -(-total // capacity):
            break
        filled, left = exact_fill(values, counts, capacity, work, plentiful_first)
        best = min(best, filled + best_fit(values, left, capacity), key=_packs)
    return best


def best_fit(values: Sequence[Any], counts: Sequence[int], capacity: float) -> Patterns:
    """Put each length, longest first, into the fullest pack that has room for it."""
    # Groups of like packs: (used, pattern, repeats). Those too full for the current length wait
    # in a heap. Each one that it releases is fuller than all with room, so those form a stack.
    too_full: list[tuple[Any, tuple[int, ...], int]] = []
    with_room: list[tuple[Any, tuple[int, ...], int]] = []
    following = 0
    while following < len(values):
        position, following = following, following + 1
        value, count = values[position], counts[position]
        while count:
            while too_full and too_full[0][0] + value <= capacity:
                with_room.append(heapq.heappop(too_full))
            used, pattern, repeats = with_room.pop() if with_room else (0, (), count)
            # Adding one by one keeps a sum of floats, taken in served order, within the limit.
            each, filled = 1, used + value
            while each < count and filled + value <= capacity:
                each, filled = each + 1, filled + value
            taken = min(repeats, count // each)
            count -= taken * each
            added = (position,) * each
            if taken == 1 and not count:
                # Floats are mostly distinct. While the heap releases no rival, this pack takes the
                # next ones too, and they need no trip through the heap.
                rival = too_full[0][0] if too_full else inf
                while following < len(values) and counts[following] == 1:
                    if not filled + values[following] <= capacity < rival + values[following]:
                        break
                    filled, following = filled + values[following], following + 1
                added += tuple(range(position + 1, following))
            heapq.heappush(too_full, (filled, pattern + added, taken))
            if pattern and taken < repeats:
                with_room.append((used, pattern, repeats - taken))
    return [(pattern, repeats) for _, pattern, repeats in too_full + with_room]


def exact_fill(
    values: Sequence[int], counts: Sequence[int], capacity: int, work: int, plentiful_first: bool
) -> tuple[Patterns, list[int]]:
    """Fill packs to the brim until `work` is spent. Return them, and the counts left over."""
    patterns: Patterns = []
    positions = {value: position for position, value in enumerate(values)}
    left = dict(zip(values, counts, strict=True))
    sizes = [value for value in values if 0 < value <= capacity]
    while sizes and work > 0:
        pack = _opening(sizes, left, capacity)
        room = capacity - sum(size * each for size, each in pack.items())
        fitting = sizes[bisect_left(sizes, -room, key=neg) :]
        if plentiful_first:
            fitting.sort(key=left.__getitem__, reverse=True)
        work -= 10 + len(fitting) // 8 + _top_up(pack, room, fitting, left, work)
        repeats = min(left[size] // each for size, each in pack.items())
        patterns.append((tuple(positions[size] for size in pack.elements()), repeats))
        for size, each in pack.items():
            left[size] -= repeats * each
            if not left[size]:
                del sizes[bisect_left(sizes, -size, key=neg)]
    return patterns, list(left.values())


def _opening(sizes: list[int], left: dict[int, int], capacity: int) -> Counter[int]:
    """Start a pack with the longest samples. Far from the brim, nothing needs choosing."""
    pack, spare = Counter({sizes[0]: 1}), capacity - 3 * sizes[0]
    for size in sizes:
        if size > spare:
            break
        each = min(left[size] - pack[size], spare // size)
        pack[size] += each
        spare -= each * size
    return pack


def _top_up(
    pack: Counter[int], room: int, sizes: list[int], left: dict[int, int], work: int
) -> int:
    """Add the samples that fill most of `room`, earlier `sizes` first. Return the work done."""
    # Subset sum: bit s of `sums` says that some of the samples tried so far add up to s.
    sums, within, trail, spent = 1, (2 << room) - 1, [], 0
    for size in sizes:
        earlier = sums
        for _ in range(left[size] - pack.get(size, 0)):
            spent += 1 + room // 2048
            grown = (sums | sums << size) & within
            if grown == sums:
                break
            sums = grown
        if sums is not earlier:
            trail.append((size, earlier))
        if sums >> room or spent > work:
            break
    target = sums.bit_length() - 1
    for size, earlier in reversed(trail):
        while not earlier >> target & 1:  # take the fewest that leave a sum of earlier sizes
            pack[size] += 1
            target -= size
    return spent


def _packs(patterns: Patterns) -> int:
    return sum(repeats for _, repeats in patterns)
