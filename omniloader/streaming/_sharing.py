"""From the lanes' batches to a round's steps. Every rank gets the same answers."""

import heapq
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from omniloader._checks import Array
from omniloader._core.seeding import permutation
from omniloader.streaming._setup import Setup


class Sizes(NamedTuple):
    """A lane's batches of one key, the pieces in them, and the most that those may be cut into."""

    batches: int = 0
    pieces: int = 0
    finest: int = 0


class Offer(NamedTuple):
    """What a lane has of each key, and whether it has read all its data."""

    sizes: dict[Any, Sizes]
    is_exhausted: bool


class Sharing(NamedTuple):
    """The `steps` of one key. Lanes are numbered as their offers are."""

    key: Any
    steps: int
    splits: Counter[int]  # how many more batches each lane must make of its own
    transfers: list[tuple[int, int, int]]  # a lane, one that serves some of its batches, how many


def share_out(offers: Sequence[Offer], setup: Setup) -> tuple[list[Sharing], bool]:
    """Return the round's steps by key, and whether the epoch ends with them."""
    lanes = len(offers)
    reading = [lane for lane, offer in enumerate(offers) if not offer.is_exhausted]
    sharings, is_last = [], not reading
    keys = dict.fromkeys(key for each in offers for key in each.sizes)
    for key in keys if setup.same_group else [None]:
        sizes = (each.sizes.get(key, Sizes()) for each in offers)
        batches, pieces, finest = zip(*sizes, strict=True)
        steps, rest = divmod(sum(batches), lanes)
        splits, short = Counter[int](), 0
        if setup.tail == "drop" and not setup.same_group:
            steps = min(batches)
            is_last = any(
                each.is_exhausted and n == steps for each, n in zip(offers, batches, strict=True)
            )
        elif reading:
            if not setup.same_group:  # only a lane that has run out gets another's batches
                steps = min(steps, *(batches[lane] for lane in reading))
            if lanes > 1 and not setup.endless:  # the last round must have batches to split
                steps = max(0, steps - 1)
        elif rest and setup.tail != "drop":
            steps += 1
            if setup.tail == "split":  # pieces are halved only if that fills the step
                most = finest if sum(pieces) < steps * lanes <= sum(finest) else pieces
                splits = _splits(batches, most, lanes - rest)
            short = lanes - rest - splits.total()
        if steps:
            have = [count + splits[lane] for lane, count in enumerate(batches)]
            need = [steps] * (lanes - short) + [steps - 1] * short
            sharings.append(Sharing(key, steps, splits, _transfers(have, need)))
    return sharings, is_last


def holding_up(offers: Sequence[Offer], setup: Setup) -> list[int]:
    """Return the lanes that must read more, after `share_out` has found no step."""
    reading = {
        lane: 0 if setup.same_group else offer.sizes.get(None, Sizes()).batches
        for lane, offer in enumerate(offers)
        if not offer.is_exhausted
    }
    fewest = min(reading.values())
    return [lane for lane, batches in reading.items() if batches == fewest]


def rising_steps(sharings: Sequence[Sharing], first: int, seed: int | None) -> list[Array]:
    """Return each sharing's steps of the round, from the one that gets the cheapest batches.

    Each step of the epoch has its own random number, and a lower one gets a cheaper batch. So
    lanes serve batches of similar cost together, roughly even if their ranks do not talk.
    """
    sizes = [each.steps for each in sharings]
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


def _transfers(have: Sequence[int], need: Sequence[int]) -> list[tuple[int, int, int]]:
    """Let each lane serve its own batches, and get what it lacks from those with most to spare."""
    transfers = [(lane, lane, count) for lane, count in enumerate(map(min, have, need)) if count]
    spare = [has - needs for has, needs in zip(have, need, strict=True)]
    givers = sorted(range(len(spare)), key=spare.__getitem__)
    for taker in range(len(spare)):
        while spare[taker] < 0:
            giver = givers[-1]
            transfers.append((giver, taker, count := min(spare[giver], -spare[taker])))
            spare[giver] -= count
            spare[taker] += count
            if not spare[giver]:
                givers.pop()
    return transfers
