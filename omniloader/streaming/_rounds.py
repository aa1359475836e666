"""A rank's rounds: its lanes read and cut their windows, and agree on steps with all others."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import chain, product
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np

from omniloader._checks import Array
from omniloader._core.plan import Plan
from omniloader._run.feed import Job
from omniloader._run.peers import Alone, Channel
from omniloader._state.stream_tables import PUT_BACK, Progress, pack, stacked
from omniloader.streaming._batching import MOST_LANES, Batches
from omniloader.streaming._dealing import Dealer
from omniloader.streaming._lane import Lane
from omniloader.streaming._mixing import Mixer, differ
from omniloader.streaming._place import Report, Round, Start, add_counts, progress_after
from omniloader.streaming._readers import Readers
from omniloader.streaming._resuming import restore
from omniloader.streaming._sharing import Sharing, holding_up, rising_steps, share_out

_MOST_WINDOWS = 16  # that an endless stream reads in search of a step of one key


class Planned(NamedTuple):
    """A round, this rank's jobs in it, and what its user should hear of."""

    round: Round
    jobs: list[Job]  # by step, and then by lane
    left_out: int  # the samples that no rank serves; only the last round has any
    notices: dict[str, str]


def rounds(start: Start, readers: Readers, peers: Channel) -> Iterator[Planned]:
    """Yield the rounds from `start` to the epoch's end. It runs in the background thread."""
    peers.agree(_view(start))
    if start.own_state:
        is_unchecked = not len(start.progress.checks)
        start = restore(peers.gather(start.own_state), start.setup, data_changed=is_unchecked)
    if start.finished:
        return
    own, mix, planned = start.setup.lanes.own, start.setup.mix, None
    step, within = divmod(start.position, len(own))
    if start.replay:
        planner = _Planner(start, *start.replay, readers, peers)
        this, jobs, *_ = planned = planner.next()
        served = start.position - this.first * len(own)
        jobs[:] = [job for job in jobs if job.number >= step * MOST_LANES + own.start + within]
        reached = progress_after(this.reports, len(own), served)
        if not (served < this.end.batches and reached.confirms(start.progress)):
            readers.forget()
            planned = None
    if planned is None:
        planner = _Planner(start, step + (within > 0), start.progress, readers, peers)
        has_new_schedule = start.replay and mix and callable(mix.weights)
        planned = planner.next(start.redraw or bool(has_new_schedule))
    while not planned.round.is_last:
        yield planned
        planned = planner.next(planned.round.ends_in_redraw)
    yield planned


def _view(start: Start) -> dict[str, Any]:
    """Return what must be the same on all ranks."""
    setup = start.setup
    return setup.settings() | {
        "grid_size": setup.lanes.total,
        "sources": list(map(str, setup.names)),
        "shards": f"checksum {crc32(repr(setup.shared_listings).encode()):08x}",
        "epoch": start.epoch,
        "step": start.position // len(setup.lanes.own),
        "the state": (start.position, start.finished, start.replay and start.replay[0]),
    }


class _Planner:
    """Makes round after round, from the `progress` of all linked lanes at `step`."""

    def __init__(
        self, start: Start, step: int, progress: Progress, readers: Readers, peers: Channel
    ) -> None:
        self._setup, self._epoch, self._step, self._peers = start.setup, start.epoch, step, peers
        self._before: Callable[[], Progress] = partial(Progress, *progress)
        setup, lanes = start.setup, start.setup.lanes
        self._totals = progress.of(lanes.own).totals.copy()
        if setup.presharded:
            self._totals["digest"] = np.tile(setup.digests, len(lanes.own))
        among = lanes.own if setup.presharded else range(lanes.total)
        dealer = Dealer(setup.listings, among, setup.seed if setup.shuffle else None, start.epoch)
        deal = lru_cache(16 * (len(lanes.own) > 1))(dealer.cycle)
        self._own: dict[int, Lane] = {}  # by their numbers among the linked lanes
        for lane, totals in zip(lanes.own, np.split(self._totals, len(lanes.own)), strict=True):
            own = progress.of(range(lane, lane + 1))._replace(totals=totals)
            mixer = Mixer(setup, own, deal, readers.open)
            self._own[lane - lanes.linked.start] = Lane(setup, mixer, own)
        self._served = _mean(peers.gather(self._own_served()))

    def next(self, redraw: bool = False) -> Planned:
        """Return the next round. To `redraw` is to make a `Mix` go on from where training is."""
        if redraw:
            self._put_back()
        batches, sharings, is_last = self._share_out()
        setup, lanes, first = self._setup, self._own.values(), self._step
        steps = sum(each.steps for each in sharings)
        has_handovers = any(i != to for each in sharings for i, to, _ in each.transfers)
        channel = self._peers if has_handovers else Alone()
        self._schedule(batches, sharings, channel)
        served = [lane.serve(batches[i], first, steps, is_last) for i, lane in self._own.items()]
        report = Report(*map(stacked, zip(*(report for report, _ in served), strict=True)))
        jobs, pieces = self._exchange([*chain(*(j for _, j in served))], report, steps, channel)
        jobs += self._empty_jobs(jobs, steps) if is_last and setup.lanes.talks else []
        jobs.sort(key=lambda job: job.number)

        left_out = sum(self._own[i].left_out(batches[i]) for i in batches) if is_last else 0
        told = pack(report) if setup.lanes.talks else report, left_out, self._own_served()
        reports, counts, tokens = zip(*self._peers.gather(told), strict=True)
        # Once a schedule has moved, what is held would be shuffled into all of the next window.
        span = self._served, _mean(tokens)
        mix, self._served = setup.mix, span[1]
        redraw = mix is not None and differ(*(mix.shares(n * setup.lanes.total) for n in span))
        own = self._before, reports, report.totals, pieces
        this = Round(setup, self._epoch, first, steps, is_last, redraw, *own)
        add_counts(self._totals, pieces)
        self._step += steps
        self._before = partial(progress_after, reports, this.width, this.end.batches)
        notices = {kind: text for lane in lanes for kind, text in lane.notices.items()}
        return Planned(this, jobs, sum(counts), notices)

    def _put_back(self) -> None:
        for lane in self._own.values():
            lane.put_back(self._served)
        totals, parts, held, checks = (each.copy() for each in self._before())
        totals["drawn"], held["age"] = self._served * (totals["source"] == 0), PUT_BACK
        self._before = partial(Progress, totals, parts, held, checks)

    def _empty_jobs(self, jobs: Sequence[Job], steps: int) -> list[Job]:
        """A lane that has no batch for a step must take it all the same, as the others wait."""
        slots = product(range(self._step, self._step + steps), self._setup.lanes.own)
        numbers = {step * MOST_LANES + lane for step, lane in slots} - {job.number for job in jobs}
        return [Job(number, [], [], 0) for number in numbers]

    def _own_served(self) -> list[float]:
        return [lane.mixer.drawn - lane.held_tokens for lane in self._own.values()]

    def _share_out(self) -> tuple[dict[int, Batches], list[Sharing], bool]:
        """Fill and cut the windows, and read on until they make a step or the data ends."""
        setup, batches = self._setup, {}
        wanted = {i: (setup.window - len(lane), 0) for i, lane in self._own.items()}
        while True:
            for i in wanted:
                lane = self._own[i]
                lane.read(*wanted[i], self._served)
                purpose = f"window of lane {lane.number} at step {self._step}"
                batches[i] = lane.cut(setup.seed_for(self._epoch, purpose))
            offers = [each.offer() for each in batches.values()]
            everyones = list(chain(*self._peers.gather(offers)))
            sharings, is_last = share_out(everyones, setup)
            if sharings or is_last:
                return batches, sharings, is_last
            # Beyond a change of the schedule, read little more than a step needs.
            short = sorted(self._own.keys() & holding_up(everyones, setup))
            wanted = {i: (setup.window, len(self._own[i]) // 2 + 1) for i in short}
            held = max(map(len, self._own.values()))
            if setup.same_group and setup.endless and held >= _MOST_WINDOWS * setup.window:
                raise ValueError(
                    f"in {_MOST_WINDOWS} windows, no group_by key has a batch for each of the "
                    f"{len(everyones)} lanes; use fewer keys or a larger window, or leave out "
                    "same_group"
                )

    def _schedule(
        self, own: dict[int, Batches], sharings: Sequence[Sharing], channel: Channel
    ) -> None:
        """Give the batches their lanes and their steps, which follow those lanes' costs."""
        setup = self._setup
        plans: dict[tuple[int, int, int], Plan] = {}  # by sharing, taker and giver
        for a, (key, _, splits, transfers) in enumerate(sharings):
            for i in splits.keys() & own.keys():
                own[i].split(key, splits[i])
            plans |= {(a, to, i): own[i].take(key, size) for i, to, size in transfers if i in own}
        costs = {name: own[name[2]].costs(plan) for name, plan in plans.items()}
        takers = {(a, to) for a, s in enumerate(sharings) for i, to, _ in s.transfers if i != to}
        for theirs in channel.gather({name: costs[name] for name in costs if name[:2] in takers}):
            costs |= theirs
        by_taker: dict[tuple[int, int], dict[int, Array]] = defaultdict(dict)
        for a, to, giver in sorted(costs):
            by_taker[a, to][giver] = costs[a, to, giver]

        rising = rising_steps(sharings, self._step, setup.seed_for(self._epoch, "steps"))
        for a, to, i in plans:
            givers = by_taker[a, to]
            every = np.concatenate(list(givers.values()))
            steps = rising[a][: len(every)].copy()
            if setup.shuffle or setup.lanes.total > 1:
                steps[np.argsort(every, kind="stable")] = rising[a][: len(every)]
            start = sum(len(each) for giver, each in givers.items() if giver < i)
            steps = steps[start : start + len(givers[i])]
            own[i].scheduled.append((setup.lanes.linked[to], plans[a, to, i], steps))

    def _exchange(
        self, jobs: list[Job], report: Report, steps: int, channel: Channel
    ) -> tuple[list[Job], Array]:
        """Send each job and its pieces' rows to the rank that serves it. Return this rank's."""
        width, pieces = len(self._own), report.pieces
        by_rank: dict[int, list[Job]] = {self._setup.lanes.rank: []}
        for job in jobs:
            by_rank.setdefault(job.number % MOST_LANES // width, []).append(job)
        ranks = np.where(pieces["step"] < steps, pieces["taker"] // width, -1)
        parcels = {rank: (some, pieces.compress(ranks == rank)) for rank, some in by_rank.items()}
        lists, tables = zip(*channel.swap(parcels).values(), strict=True)
        return list(chain(*lists)), stacked(tables)


def _mean(served: Sequence[Sequence[float]]) -> float:
    """Return the lanes' mean as a whole number, of which a later mean is exactly the same."""
    return float(np.floor(np.mean(served)).clip(0))
