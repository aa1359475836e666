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
    """Every rank serves `steps` batches, after making its `splits` and handing `gifts` over."""

    steps: int
    last: bool
    splits: Sequence[int]
    gifts: Sequence[Gift] = ()


def stop_with_first(offers: Sequence[Offer]) -> Verdict:
    """Serve what the rank with fewest has, and end when that was all of some rank's data."""
    steps = min(offer.batches for offer in offers)
    last = any(offer.dry and offer.batches == steps for offer in offers)
    return Verdict(steps, last, [0] * len(offers))


def even_out(offers: Sequence[Offer]) -> Verdict:
    """Serve what the rank with fewest has, and supply ranks that have run dry from the others."""
    ranks = len(offers)
    steps, rest = divmod(sum(offer.batches for offer in offers), ranks)
    splits = [0] * ranks
    reading = [offer.batches for offer in offers if not offer.dry]
    if reading:
        # One step is kept back, so that the last round has batches to split however little comes.
        steps = max(0, min(steps, *reading) - 1)
    elif rest and sum(offer.samples for offer in offers) >= (steps + 1) * ranks:
        steps += 1
        for _ in range(ranks - rest):
            able = (r for r, offer in enumerate(offers) if offer.batches + splits[r] < offer.samples)
            splits[min(able, key=lambda r: offers[r].batches + splits[r])] += 1
    spare = [offer.batches + more - steps for offer, more in zip(offers, splits, strict=True)]
    return Verdict(steps, not reading, splits, _gifts(spare))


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
