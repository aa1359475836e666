"""How many steps a round has. Each rank gets the same answer from all ranks' supplies."""

from collections.abc import Sequence
from typing import NamedTuple


class Supply(NamedTuple):
    """The batches that a rank has ready, the samples in them, and whether all its data is read."""

    batches: int
    samples: int
    exhausted: bool


class Handover(NamedTuple):
    giver: int
    taker: int
    batches: int


class Decision(NamedTuple):
    """Every rank serves `steps` batches, once the `splits` and the `handovers` are made."""

    steps: int
    last: bool
    splits: Sequence[int] = ()  # a rank is listed once for each batch that it must split
    handovers: Sequence[Handover] = ()


def stop_with_first(supplies: Sequence[Supply]) -> Decision:
    """Serve as many batches as the rank with the fewest has. End when any rank runs out."""
    steps = min(supply.batches for supply in supplies)
    return Decision(steps, any(supply.exhausted and supply.batches == steps for supply in supplies))


def even_out(supplies: Sequence[Supply]) -> Decision:
    """Like `stop_with_first`, but ranks that have run out get batches from the others."""
    ranks, batches = len(supplies), [supply.batches for supply in supplies]
    steps, rest = divmod(sum(batches), ranks)
    reading = [supply.batches for supply in supplies if not supply.exhausted]
    splits: list[int] = []
    if reading:
        # Keep one step back, so that the last round always has batches to split.
        steps = max(0, min(steps, *reading) - 1)
    elif rest and sum(supply.samples for supply in supplies) >= (steps + 1) * ranks:
        steps += 1
        for _ in range(ranks - rest):
            able = (rank for rank, supply in enumerate(supplies) if batches[rank] < supply.samples)
            splits.append(min(able, key=batches.__getitem__))
            batches[splits[-1]] += 1
    return Decision(steps, not reading, splits, _handovers([count - steps for count in batches]))


def _handovers(spare: list[int]) -> list[Handover]:
    """Move batches from the ranks with the most `spare` to those where it is negative."""
    handovers = []
    givers = sorted(range(len(spare)), key=spare.__getitem__)
    for taker in range(len(spare)):
        while spare[taker] < 0:
            giver = givers[-1]
            count = min(spare[giver], -spare[taker])
            handovers.append(Handover(giver, taker, count))
            spare[giver] -= count
            spare[taker] += count
            if not spare[giver]:
                givers.pop()
    return handovers
