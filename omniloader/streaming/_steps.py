"""From the lanes' batches to a round's steps. Every rank gets the same answers."""

import heapq
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from omniloader._checks import Array
from omniloader._core.seeding import permutation
from omniloader.streaming._setup import Setup


class Stock(NamedTuple):
    """A lane's batches of one key, the pieces in them, and the most that those may be cut into."""

    batches: int = 0
    pieces: int = 0
    finest: int = 0


class Supply(NamedTuple):
    """What a lane has of each key, and whether it has read all its data."""

    stocks: dict[Any, Stock]
    is_exhausted: bool


class Allotment(NamedTuple):
    """The `steps` of one key. Lanes are numbered as their supplies are."""

    key: Any
    steps: int
    splits: Counter[int]  # how many more batches each lane must make of its own
    lots: list[tuple[int, int, int]]  # a lane, the lane that serves some of its batches, how many


def allot(supplies: Sequence[Supply], setup: Setup) -> tuple[list[Allotment], bool]:
    """Return the round's steps by key, and whether the epoch ends with them."""
    lanes = len(supplies)
    reading = [lane for lane, supply in enumerate(supplies) if not supply.is_exhausted]
    allotments, is_last = [], not reading
    keys = dict.fromkeys(key for each in supplies for key in each.stocks)
    for key in keys if setup.same_group else [None]:
        stocks = (each.stocks.get(key, Stock()) for each in supplies)
        batches, pieces, finest = zip(*stocks, strict=True)
        steps, rest = divmod(sum(batches), lanes)
        splits, short = Counter[int](), 0
        if setup.tail == "drop" and not setup.same_group:
            steps = min(batches)
            is_last = any(
                each.is_exhausted and n == steps for each, n in zip(supplies, batches, strict=True)
            )
        elif reading:
            if not setup.same_group:  # only a lane that has run out gets another's batches
                steps = min(steps, *(batches[lane] for lane in reading))
            if lanes > 1 and not setup.endless:  # the last round must have batches to split
                steps = max(0, steps - 1)
        elif rest and setup.tail == "uneven":
            steps, short = steps + 1, lanes - rest
        elif rest and setup.tail == "split" and sum(finest) >= (steps + 1) * lanes:
            most = pieces if sum(pieces) >= (steps + 1) * lanes else finest
            steps, splits = steps + 1, _splits(batches, most, lanes - rest)
        if steps:
            have = [count + splits[lane] for lane, count in enumerate(batches)]
            need = [steps] * (lanes - short) + [steps - 1] * short
            allotments.append(Allotment(key, steps, splits, _lots(have, need)))
    return allotments, is_last


def holding_up(supplies: Sequence[Supply], setup: Setup) -> list[int]:
    """Return the lanes that must read more, after `allot` has found no step."""
    reading = {
        lane: 0 if setup.same_group else supply.stocks.get(None, Stock()).batches
        for lane, supply in enumerate(supplies)
        if not supply.is_exhausted
    }
    fewest = min(reading.values())
    return [lane for lane, batches in reading.items() if batches == fewest]


def rising_steps(allotments: Sequence[Allotment], first: int, seed: int | None) -> list[Array]:
    """Return each allotment's steps of the round, from the one that gets the cheapest batches.

    Each step of the epoch has its own random number, and a lower one gets a cheaper batch. So
    lanes serve batches of similar cost together, roughly even if their ranks do not talk.
    """
    sizes = [each.steps for each in allotments]
    steps: Array = np.arange(sum(sizes))
    luck = steps
    if seed is not None:
        steps = permutation(len(steps), seed + first + 1)
        luck = np.random.PCG64(seed).advance(first).random_raw(len(steps))
    return [
        own[np.argsort(luck[own], kind="stable")] for own in np.split(steps, np.cumsum(sizes))[:-1]
    ]


def _splits(batches: Sequence[int], limits: Sequence[int], extra: int) -> Counter[int]:
    """Return how often each lane splits a batch. Those with the fewest batches go first."""
    options = (
        (count, lane)
        for lane, (have, most) in enumerate(zip(batches, limits, strict=True))
        for count in range(have, min(most, have + extra))
    )
    return Counter(lane for _, lane in heapq.nsmallest(extra, options))


def _lots(have: Sequence[int], need: Sequence[int]) -> list[tuple[int, int, int]]:
    """Let each lane serve its own batches, and get what it lacks from those with most to spare."""
    lots = [(lane, lane, count) for lane, count in enumerate(map(min, have, need)) if count]
    spare = [has - needs for has, needs in zip(have, need, strict=True)]
    givers = sorted(range(len(spare)), key=spare.__getitem__)
    for taker in range(len(spare)):
        while spare[taker] < 0:
            giver = givers[-1]
            lots.append((giver, taker, count := min(spare[giver], -spare[taker])))
            spare[giver] -= count
            spare[taker] += count
            if not spare[giver]:
                givers.pop()
    return lots
