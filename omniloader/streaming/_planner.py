"""A rank's rounds: read a window, cut it, agree with the other ranks, and deliver the batches."""

from collections import ChainMap, defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple, TypeAlias

import numpy as np

from omniloader._checks import Array
from omniloader.streaming._fitting import Batch, Piece, names_of, tokens_of
from omniloader.streaming._intake import Intake
from omniloader.streaming._peers import Alone, Line
from omniloader.streaming._place import COUNTS, Counts, Due, Place
from omniloader.streaming._rounds import Offer, Verdict, even_out, stop_with_first
from omniloader.streaming._setup import Setup
from omniloader.streaming._windows import (
    costs_of,
    cut_window,
    shuffled,
    split_batches,
    steps_by_cost,
)

Slot: TypeAlias = tuple[int, int, Batch]  # a step, the rank that serves it, and the batch


class Round(NamedTuple):
    """The place before a run of steps, their batches, and the counts before each and after all."""

    place: Place
    batches: list[Batch]
    counts: Array


class Planner:
    """Makes the rounds from `place` to the epoch's end. Only the background thread calls it."""

    def __init__(self, setup: Setup, place: Place, intake: Intake, peers: Line) -> None:
        self._setup, self._intake, self._peers = setup, intake, peers
        self._place = place
        self._counts = place.counts.copy()
        self._ready: list[Batch] = []  # oldest first, so that none is carried over for long
        self._waiting: list[Piece] = []
        self._is_starved = False  # a round had no steps for lack of this rank's batches

    def rounds(self) -> Iterator[Round]:
        """Yield the rounds that have steps, and the last one in any case."""
        try:
            self._check_ranks_agree()
            current = self._resumed_round()
            while not current.place.last:
                if current.batches:
                    yield current
                current = self._next_round()
            yield current
        except Exception as error:
            self._peers.leave(f"{type(error).__name__}: {error}")
            raise

    def _check_ranks_agree(self) -> None:
        setup, place = self._setup, self._place
        settings = setup.settings()
        ours = {**settings["data"], **settings["order"], "tail": setup.tail}
        ours |= {"epoch": place.epoch, "step": place.step, "the round's end": place.until}
        if setup.presharded:
            del ours["shards"]
        for rank, theirs in enumerate(self._peers.gather(ours)):
            for name, value in ours.items():
                if theirs.get(name, value) != value:
                    raise ValueError(
                        f"{name} is {value!r} on rank {setup.rank}, but {theirs[name]!r} on rank "
                        f"{rank}; build, load and iterate the loader alike on every rank"
                    )

    def _resumed_round(self) -> Round:
        place = self._place
        if place.last and place.step == place.until:
            return Round(place, [], place.counts[None])
        pieces = self._intake.read_again(place.held())
        self._ready = [[pieces[name] for name in names] for names in place.surplus]
        self._waiting = [pieces[name] for name in place.waiting]
        slots = [(step, rank, [pieces[name] for name in names]) for step, rank, names in place.due]
        return self._delivered(slots, self._peers)

    def _next_round(self) -> Round:
        setup = self._setup
        self._fill()
        offer = Offer(len(self._ready), sum(map(len, self._ready)), self._is_dry)
        offers = self._peers.gather(offer)
        evens = setup.tail == "split" and not setup.mix and len(offers) > 1
        verdict = even_out(offers) if evens else stop_with_first(offers)
        fewest = min((each.batches for each in offers if not each.dry), default=None)
        self._is_starved = not verdict.steps and offer.batches == fewest

        self._ready = split_batches(self._ready, verdict.splits.count(setup.rank), setup.limits)
        line = self._peers if verdict.gifts else Alone()  # without gifts there is no more to say
        slots = self._scheduled(self._allotted(verdict), line)
        self._place = self._place._replace(
            step=self._place.until,
            until=self._place.until + verdict.steps,
            last=verdict.last,
            counts=self._counts.copy(),
            due=tuple(Due(step, rank, names_of(batch)) for step, rank, batch in slots),
            surplus=tuple(map(names_of, self._ready)),
            waiting=names_of(self._waiting),
            left_out=self._left_out() if verdict.last else 0,
        )
        return self._delivered(slots, line)

    @property
    def _is_dry(self) -> bool:
        cursor, shards = self._place.progress.cursors[0], self._setup.catalog.sources[0].shards
        return not self._setup.mix and not cursor.parts and cursor.next >= len(shards)

    def _fill(self) -> None:
        """Read until a window of samples is held, and add their batches to those that are ready."""
        setup, place = self._setup, self._place
        held = [sum([not piece.start for piece in batch]) for batch in self._ready]
        wanted = setup.window if self._is_starved else setup.window - sum(held)
        has_room = self._is_starved or wanted >= max([1, *held])  # for a whole batch at least
        if self._is_dry or not has_room:
            return
        fresh, skipped = self._intake.read(wanted)
        self._counts[:, COUNTS.index("skipped")] += skipped
        self._place = place._replace(progress=self._intake.progress(), windows=place.windows + 1)
        name = f"window {place.windows} of rank {setup.rank}"
        fresh = shuffled(fresh, setup.seed_for(place.epoch, f"samples of {name}"))
        batches, self._waiting = cut_window(self._waiting, fresh, setup.policy, self._is_dry)
        self._ready += shuffled(batches, setup.seed_for(place.epoch, f"batches of {name}"))

    def _allotted(self, verdict: Verdict) -> dict[int, list[Batch]]:
        """Take this round's batches from those that are ready, by the rank that serves them."""
        me = self._setup.rank
        gifts = [(gift.taker, gift.batches) for gift in verdict.gifts if gift.giver == me]
        lots = {}
        for taker, count in [(me, verdict.steps), *gifts]:
            lots[taker], self._ready = self._ready[:count], self._ready[count:]
        return lots

    def _scheduled(self, lots: dict[int, list[Batch]], line: Line) -> list[Slot]:
        """Give each batch its step. A rank orders by cost all that it gets, from whichever rank."""
        setup, first = self._setup, self._place.until
        if not setup.shuffle and setup.num_replicas == 1:
            return [(step, 0, batch) for step, batch in enumerate(lots[0], first)]
        coming = line.swap({taker: costs_of(lot, setup.limits) for taker, lot in lots.items()})
        seed = setup.seed_for(self._place.epoch, "steps")
        steps = iter(steps_by_cost(list(chain(*coming.values())), first, seed))
        granted = line.swap({giver: list(islice(steps, len(c))) for giver, c in coming.items()})
        return [
            (step, taker, batch)
            for taker, lot in lots.items()
            for step, batch in zip(granted[taker], lot, strict=True)
        ]

    def _left_out(self) -> int:
        """Return how many samples all ranks leave, counting what is unread as one a rank."""
        unread = 0 if self._is_dry else len(self._waiting) + 1
        return sum(self._peers.gather(sum(map(len, self._ready)) + unread))

    def _delivered(self, slots: Sequence[Slot], line: Line) -> Round:
        """Send each batch to the rank that serves it, and return the round of those received."""
        parcels: dict[int, dict[int, Batch]] = defaultdict(dict)
        for step, taker, batch in slots:
            parcels[taker][step] = batch
        by_step = ChainMap(*line.swap(parcels).values())
        batches = [by_step[step] for step in range(self._place.step, self._place.until)]
        counts = _running_counts(self._counts, batches)
        self._counts = counts[-1].copy()
        return Round(self._place, batches, counts)


def _running_counts(before: Counts, batches: Sequence[Batch]) -> Array:
    """Return the counts before each batch and after all. A sample counts with its first piece."""
    pieces = [piece for batch in batches for piece in batch]
    steps = np.repeat(np.arange(1, len(batches) + 1), np.fromiter(map(len, batches), np.intp))
    cells = (steps, np.array([piece.source for piece in pieces], np.intp))
    counts = np.zeros((len(batches) + 1, *before.shape))
    counts[0] = before
    samples, tokens, _ = counts.transpose(2, 0, 1)
    np.add.at(samples, cells, [not piece.start for piece in pieces])
    np.add.at(tokens, cells, [tokens_of(piece.length) for piece in pieces])
    return counts.cumsum(axis=0)
