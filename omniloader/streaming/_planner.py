"""A rank's rounds: read a window, cut it, agree with the other ranks, and deliver the batches."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from omniloader._checks import Array
from omniloader._core.plan import run_numbers
from omniloader._run.peers import Alone, Channel
from omniloader.streaming._intake import Intake
from omniloader.streaming._place import COUNTS, NOTHING_DUE, Counts, Due, Place
from omniloader.streaming._rounds import Decision, Supply, even_out, stop_with_first
from omniloader.streaming._setup import Setup
from omniloader.streaming._tables import NO_BATCHES, NO_PIECES, Batches
from omniloader.streaming._windows import (
    costs_of,
    cut_window,
    shuffled,
    split_batches,
    steps_by_cost,
)
from omniloader.streaming._workers import Job


class Round(NamedTuple):
    """A run of steps: the place before it, its batches, and the counts before and after each."""

    place: Place
    jobs: list[Job]
    counts: Array


class Planner:
    """Makes the rounds from `place` to the epoch's end. Only the background thread calls it."""

    def __init__(self, setup: Setup, place: Place, intake: Intake, peers: Channel) -> None:
        self._setup, self._intake, self._peers = setup, intake, peers
        self._place = place
        self._counts = place.counts.copy()
        self._ready = NO_BATCHES  # oldest first, so that none is carried over for long
        self._waiting = NO_PIECES
        self._held_up_others = False  # the last round was empty: this rank had too few batches

    def rounds(self) -> Iterator[Round]:
        """Yield the rounds that have steps, and the last one in any case."""
        try:
            self._check_ranks_agree()
            current = self._resumed_round()
            while not current.place.last:
                if current.jobs:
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
        ours |= {"epoch": place.epoch, "step": place.step, "the last planned step": place.until}
        if setup.presharded:
            del ours["shards"]
        for rank, theirs in enumerate(self._peers.gather(ours)):
            for name, value in ours.items():
                if theirs.get(name, value) != value:
                    raise ValueError(
                        f"{name} is {value!r} on rank {setup.rank}, but {theirs[name]!r} on rank "
                        f"{rank}; build, load and iterate the loader in the same way on every rank"
                    )

    def _resumed_round(self) -> Round:
        place = self._place
        if place.last and place.step == place.until:
            return Round(place, [], place.counts[None])
        pieces = self._intake.read_again(place.held())
        sizes = [len(place.due.batches.pieces), len(place.surplus.pieces)]
        due, surplus, waiting = np.split(np.arange(len(pieces)), np.cumsum(sizes))
        self._ready, self._waiting = (
            Batches(pieces[surplus], place.surplus.offsets),
            pieces[waiting],
        )
        batches = Batches(pieces[due], place.due.batches.offsets)
        return self._delivered(place.due._replace(batches=batches), self._peers)

    def _next_round(self) -> Round:
        setup = self._setup
        self._fill()
        supply = Supply(len(self._ready), len(self._ready.pieces), self._is_exhausted)
        supplies = self._peers.gather(supply)
        evens = setup.tail == "split" and not setup.mix and len(supplies) > 1
        decision = even_out(supplies) if evens else stop_with_first(supplies)
        fewest = min((each.batches for each in supplies if not each.exhausted), default=None)
        self._held_up_others = not decision.steps and supply.batches == fewest

        self._ready = split_batches(self._ready, decision.splits.count(setup.rank), setup.limits)
        channel = self._peers if decision.handovers else Alone()  # else no exchange is needed
        due = self._scheduled(self._taken_by_rank(decision), channel)
        self._place = self._place._replace(
            step=self._place.until,
            until=self._place.until + decision.steps,
            last=decision.last,
            counts=self._counts.copy(),
            due=due._replace(batches=due.batches.emptied()),
            surplus=self._ready.emptied(),
            waiting=self._waiting.emptied(),
            left_out=self._left_out() if decision.last else 0,
        )
        return self._delivered(due, channel)

    @property
    def _is_exhausted(self) -> bool:
        cursor, shards = self._place.progress.cursors[0], self._setup.catalog.sources[0].shards
        return not self._setup.mix and not cursor.parts and cursor.next >= len(shards)

    def _fill(self) -> None:
        """Read until a window of samples is held, and add their batches to those that are ready."""
        setup, place = self._setup, self._place
        room = setup.window - np.count_nonzero(self._ready.pieces.names["start"] == 0)
        # With room for less than a batch, the policy would have nothing to choose from.
        has_room = room >= self._ready.sizes.max(initial=1)
        if self._is_exhausted or not (has_room or self._held_up_others):
            return
        fresh, skipped = self._intake.read(setup.window if self._held_up_others else int(room))
        self._counts[:, COUNTS.index("skipped")] += skipped
        self._place = place._replace(progress=self._intake.progress(), windows=place.windows + 1)
        name = f"window {place.windows} of rank {setup.rank}"
        fresh = shuffled(fresh, setup.seed_for(place.epoch, f"samples of {name}"))
        batches, self._waiting = cut_window(self._waiting, fresh, setup.policy, self._is_exhausted)
        batches = shuffled(batches, setup.seed_for(place.epoch, f"batches of {name}"))
        self._ready = Batches.joined([self._ready, batches])

    def _taken_by_rank(self, decision: Decision) -> dict[int, Batches]:
        """Take this round's batches from those that are ready, by the rank that serves them."""
        me = self._setup.rank
        handovers = [(each.taker, each.batches) for each in decision.handovers if each.giver == me]
        lots = {}
        for taker, count in [(me, decision.steps), *handovers]:
            lots[taker], self._ready = self._ready[:count], self._ready[count:]
        return lots

    def _scheduled(self, lots: dict[int, Batches], channel: Channel) -> Due:
        """Give each batch its step. The rank that will serve the batches orders them by cost."""
        setup, first = self._setup, self._place.until
        if setup.shuffle or setup.num_replicas > 1:
            costs = channel.swap(
                {taker: costs_of(lot, setup.limits) for taker, lot in lots.items()}
            )
            seed = setup.seed_for(self._place.epoch, "steps")
            given = steps_by_cost(list(costs.values()), first, seed)
            steps = channel.swap(dict(zip(costs, given, strict=True)))
        else:
            steps = {0: first + np.arange(len(lots[0]))}
        return Due(
            np.concatenate([steps[taker] for taker in lots]),
            np.repeat(list(lots), [len(lot) for lot in lots.values()]),
            Batches.joined(lots.values()),
        )

    def _left_out(self) -> int:
        """Return at least how many samples go unserved. A rank's unread data counts as one."""
        unread = 0 if self._is_exhausted else len(self._waiting) + 1
        return sum(self._peers.gather(len(self._ready.pieces) + unread))

    def _delivered(self, due: Due, channel: Channel) -> Round:
        """Send each batch to the rank that serves it, and return the round of those received."""
        parcels = {rank: due.only(due.ranks == rank) for rank in set(due.ranks.tolist())}
        received = [NOTHING_DUE, *channel.swap(parcels).values()]
        steps = np.concatenate([parcel.steps for parcel in received])
        batches = Batches.joined(parcel.batches for parcel in received)[np.argsort(steps)]
        counts = _running_counts(self._counts, batches)
        self._counts = counts[-1].copy()
        names, samples = batches.pieces.names, batches.pieces.samples.tolist()
        jobs = [(names[a:b], samples[a:b]) for a, b in pairwise(batches.offsets.tolist())]
        return Round(self._place, jobs, counts)


def _running_counts(before: Counts, batches: Batches) -> Array:
    """Return the counts before each batch and after all. A sample counts with its first piece."""
    names, shape = batches.pieces.names, (1 + len(batches), len(before))
    cells = (1 + run_numbers(batches.offsets)) * len(before) + names["source"]
    added = np.zeros((*shape, len(COUNTS)))
    for count, amounts in [("samples", names["start"] == 0), ("tokens", batches.pieces.tokens)]:
        added[..., COUNTS.index(count)] = np.bincount(cells, amounts, np.prod(shape)).reshape(shape)
    added[0] = before
    return added.cumsum(axis=0)
