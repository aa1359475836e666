"""A rank's rounds: its lanes read and cut their windows, and agree on steps with all others."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import chain, count
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np

from omniloader._checks import Array
from omniloader._core.grid import steps_by_cost
from omniloader._core.plan import Plan
from omniloader._run.feed import Job
from omniloader._run.peers import Alone, Channel
from omniloader.streaming._backlog import (
    Backlog,
    Ledger,
    Note,
    add_counts,
    pack,
    stacked,
    turns_of,
)
from omniloader.streaming._format1 import complete_laps, settings_of
from omniloader.streaming._intake import Intake
from omniloader.streaming._lane import MOST_LANES, Lane, Lot
from omniloader.streaming._place import Round, Start
from omniloader.streaming._readers import Readers
from omniloader.streaming._setup import Lanes, Setup
from omniloader.streaming._steps import Allotment, allot, holding_up, rising_steps

_MOST_WINDOWS = 16  # that an endless stream reads in search of a step of one key


class Delivery(NamedTuple):
    """A round, this rank's jobs in it, and what its user should hear of."""

    round: Round
    jobs: list[Job]  # by step, and then by lane
    left_out: int  # the samples that no rank serves; only the last round has any
    skipped: float  # this rank's tokens that were too long
    unreadable: str | None  # where this rank first met a `None`


def deliveries(
    setup: Setup, lanes: Lanes, start: Start, readers: Readers, peers: Channel
) -> Iterator[Delivery]:
    """Yield the rounds from `start` to the epoch's end. It runs in the background thread."""
    step, within = divmod(start.position, len(lanes.own))
    peers.agree(_view(setup, lanes, start))
    if start.finished:
        return
    if start.replay:
        rounds = _Rounds(setup, lanes, start.epoch, *start.replay, readers, peers)
        delivery = rounds.next()
        served = start.position - start.replay.step * len(lanes.own)
        ledger = delivery.round.ledger
        is_same = served < delivery.round.batches and ledger.backlog(served).equals(start.backlog)
        if is_same:
            last = (step * MOST_LANES) + lanes.own.start + within
            delivery.jobs[:] = [job for job in delivery.jobs if job.number >= last]
    if not (start.replay and is_same):
        readers.forget()
        # Each rank speaks for its own lanes, since it may have loaded a state of no others.
        owns = peers.gather(pack(start.backlog.of(lanes.own)))
        backlog = Backlog.joined(map(Backlog.unpacked, owns))
        if start.released:
            backlog = complete_laps(backlog, setup, settings_of(start.released), lanes.total)
        rounds = _Rounds(setup, lanes, start.epoch, step + (within > 0), backlog, readers, peers)
        delivery = rounds.next()
    while not delivery.round.is_last:
        yield delivery
        delivery = rounds.next()
    yield delivery


def _view(setup: Setup, lanes: Lanes, start: Start) -> dict[str, Any]:
    """Return what must be the same on all ranks."""
    listings = None if setup.presharded else setup.listings(lanes.total)
    return setup.settings() | {
        "grid_size": lanes.total,
        "interleave": None if setup.presharded else setup.widths,
        "sources": list(map(str, setup.names)),
        "shards": f"checksum {crc32(repr(listings).encode()):08x}",
        "epoch": start.epoch,
        "step": start.position // len(lanes.own),
        "the state": (start.position, start.finished, start.replay and start.replay.step),
    }


class _Rounds:
    """Makes round after round, from the `backlog` of all lanes of the party at `step`."""

    def __init__(
        self,
        setup: Setup,
        lanes: Lanes,
        epoch: int,
        step: int,
        backlog: Backlog,
        readers: Readers,
        peers: Channel,
    ) -> None:
        self._setup, self._lanes, self._peers = setup, lanes, peers
        self._epoch, self._step = epoch, step
        self._before: Callable[[], Backlog] = partial(Backlog, *backlog)
        self._tallies = backlog.of(lanes.own).tallies.copy()
        self._skipped = self._tallies["skipped"].sum()
        if setup.presharded:
            self._tallies["digest"] = np.tile(setup.digests, len(lanes.own))
        deal = lru_cache(16 * (len(lanes.own) > 1))(setup.dealer(lanes, epoch).lap)
        self._own: dict[int, Lane] = {}  # by their numbers within the party
        for lane, tallies in zip(lanes.own, np.split(self._tallies, len(lanes.own)), strict=True):
            own = backlog.of(range(lane, lane + 1))
            intake = Intake(setup, lanes.total, own, deal, readers.open)
            self._own[lane - lanes.party.start] = Lane(setup, intake, tallies, own.held)

    def next(self) -> Delivery:
        allotments, is_last = self._allot()
        first, steps, width = self._step, sum(each.steps for each in allotments), len(self._own)
        has_handovers = any(giver != taker for each in allotments for giver, taker, _ in each.lots)
        channel = self._peers if has_handovers else Alone()
        lots = self._lots(allotments, channel)
        served = [lane.serve(lots[i], first, steps, is_last) for i, lane in self._own.items()]
        note = Note(*map(stacked, zip(*(note for note, _ in served), strict=True)))
        jobs, pieces = self._exchange([*chain(*(jobs for _, jobs in served))], note, steps, channel)

        left_out = sum(lane.left_out() for lane in self._own.values()) if is_last else 0
        is_alone = isinstance(self._peers, Alone)
        notes = self._peers.gather((note if is_alone else pack(note), left_out))
        ledger = Ledger([note for note, _ in notes], width)
        turns = turns_of(pieces, width)
        order = np.argsort(turns)
        own = note.tallies, pieces.take(order), turns[order]
        this = Round(self._epoch, first, steps, is_last, self._before, ledger, *own)

        skipped = note.tallies["skipped"].sum() - self._skipped
        skipped += pieces["skipped"] @ (pieces["tokens"] > 0)  # not those dropped at the end
        add_counts(self._tallies, pieces)
        self._step, self._before = first + steps, partial(ledger.backlog, this.batches)
        self._skipped = self._tallies["skipped"].sum()
        unreadable = next(
            filter(None, (lane.first_unreadable for lane in self._own.values())), None
        )
        return Delivery(this, jobs, sum(count for _, count in notes), skipped, unreadable)

    def _allot(self) -> tuple[list[Allotment], bool]:
        """Fill and cut the windows, and read on until they make a step or the data ends."""
        setup = self._setup
        wanted, supplies = {i: setup.window - len(lane) for i, lane in self._own.items()}, {}
        for windows in count(1):
            for i in wanted.keys() & self._own.keys():
                lane = self._own[i]
                lane.read(wanted[i])
                purpose = f"window of lane {lane.number} at step {self._step}"
                supplies[i] = lane.cut(setup.seed_for(self._epoch, purpose))
            everyones = list(chain(*self._peers.gather([supplies[i] for i in self._own])))
            allotments, is_last = allot(everyones, setup)
            if allotments or is_last:
                break
            if setup.same_group and setup.endless and windows == _MOST_WINDOWS:
                raise ValueError(
                    f"in {windows} windows, no group_by key has a batch for each of the "
                    f"{len(everyones)} lanes; use fewer keys or a larger window, or leave out "
                    "same_group"
                )
            wanted = dict.fromkeys(holding_up(everyones, setup), setup.window)
        return allotments, is_last

    def _lots(self, allotments: Sequence[Allotment], channel: Channel) -> dict[int, list[Lot]]:
        """Return each own lane's batches with their steps, which follow the takers' costs."""
        setup, own = self._setup, self._own
        plans: dict[tuple[int, int, int], Plan] = {}  # by allotment, taker and giver
        for a, (key, _, splits, lots) in enumerate(allotments):
            for i in splits.keys() & own.keys():
                own[i].split(key, splits[i])
            plans |= {(a, to, i): own[i].take(key, size) for i, to, size in lots if i in own}
        costs = {name: own[name[2]].costs(plan) for name, plan in plans.items()}
        takers = {(a, to) for a, each in enumerate(allotments) for i, to, _ in each.lots if i != to}
        for theirs in channel.gather({name: costs[name] for name in costs if name[:2] in takers}):
            costs |= theirs
        by_taker: dict[tuple[int, int], dict[int, Array]] = defaultdict(dict)
        for a, to, giver in sorted(costs):
            by_taker[a, to][giver] = costs[a, to, giver]

        rising = rising_steps(allotments, self._step, setup.seed_for(self._epoch, "steps"))
        result: dict[int, list[Lot]] = {i: [] for i in own}
        for a, to, i in plans:
            givers = by_taker[a, to]
            every = np.concatenate(list(givers.values()))
            steps = rising[a][: len(every)].copy()
            if setup.shuffle or self._lanes.total > 1:
                steps[steps_by_cost(every, 1)] = rising[a][: len(every)]
            start = sum(len(each) for giver, each in givers.items() if giver < i)
            steps = steps[start : start + len(givers[i])]
            result[i].append(Lot(self._lanes.party[to], plans[a, to, i], steps))
        return result

    def _exchange(
        self, jobs: list[Job], note: Note, steps: int, channel: Channel
    ) -> tuple[list[Job], Array]:
        """Send each job and its pieces' rows to the rank that serves it. Return this rank's."""
        width, pieces = len(self._own), note.pieces.compress(note.pieces["step"] < steps)
        by_rank: dict[int, list[Job]] = {self._lanes.own.start // width: []}
        for job in jobs:
            by_rank.setdefault(job.number % MOST_LANES // width, []).append(job)
        ranks = pieces["taker"] // width
        parcels = {rank: (some, pieces.compress(ranks == rank)) for rank, some in by_rank.items()}
        lists, tables = zip(*channel.swap(parcels).values(), strict=True)
        return sorted(chain(*lists), key=lambda job: job.number), stacked(tables)
