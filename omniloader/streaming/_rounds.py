"""What the ranks do in a round. Every rank works it out alike, from what all of them offer."""

from collections.abc import Sequence
from typing import NamedTuple


class Offer(NamedTuple):
    """The batches that a rank has ready, the samples in them, and whether it has read all."""

    batches: int
    samples: int
    dry: bool


class Gift(NamedTuple):
    giver: int
    taker: int
    batches: int


class Verdict(NamedTuple):
    """Every rank serves `steps` batches, once the `splits` and the `gifts` are made."""

    steps: int
    last: bool
    splits: Sequence[int] = ()  # a rank is listed once for each batch that it must split
    gifts: Sequence[Gift] = ()


def stop_with_first(offers: Sequence[Offer]) -> Verdict:
    """Serve what the rank with fewest has, and end when that was all of some rank's data."""
    steps = min(offer.batches for offer in offers)
    return Verdict(steps, any(offer.dry and offer.batches == steps for offer in offers))


def even_out(offers: Sequence[Offer]) -> Verdict:
    """Serve what the rank with fewest has, and supply ranks that have run dry from the others."""
    ranks, batches = len(offers), [offer.batches for offer in offers]
    steps, rest = divmod(sum(batches), ranks)
    reading = [offer.batches for offer in offers if not offer.dry]
    splits: list[int] = []
    if reading:
        # One step is kept back, so that the last round has batches to split however little comes.
        steps = max(0, min(steps, *reading) - 1)
    elif rest and sum(offer.samples for offer in offers) >= (steps + 1) * ranks:
        steps += 1
        for _ in range(ranks - rest):
            able = (rank for rank, offer in enumerate(offers) if batches[rank] < offer.samples)
            splits.append(min(able, key=batches.__getitem__))
            batches[splits[-1]] += 1
    return Verdict(steps, not reading, splits, _gifts([count - steps for count in batches]))


def _gifts(spare: list[int]) -> list[Gift]:
    """Make up every rank's lack (a negative `spare`), from the ranks with most to spare."""
    gifts = []
    givers = sorted(range(len(spare)), key=spare.__getitem__)
    for taker in range(len(spare)):
        while spare[taker] < 0:
            giver = givers[-1]
            count = min(spare[giver], -spare[taker])
            gifts.append(Gift(giver, taker, count))
            spare[giver] -= count
            spare[taker] += count
            if not spare[giver]:
                givers.pop()
    return gifts
