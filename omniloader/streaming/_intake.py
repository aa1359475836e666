"""The order in which a lane reads: shards in turn, and the sources of a mix by their shares."""

import heapq
import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice, starmap, zip_longest
from typing import TypeAlias

from omniloader._checks import Array
from omniloader.streaming._backlog import Backlog
from omniloader.streaming._dealing import Part
from omniloader.streaming._reading import KEPT, POSITION, Record, tokens_of
from omniloader.streaming._setup import Setup
from omniloader.streaming.mix import Mix

Opener: TypeAlias = Callable[[Part, Sequence[int]], Iterator[Record]]


class Intake:
    """Reads one lane's samples. Their order depends only on its backlog, so it can be resumed.

    Args:
        setup: The stream.
        lanes: The number of lanes.
        backlog: Where this lane stands.
        deal: Returns every lane's parts of a source and a lap.
        open_part: Reads a part.
    """

    def __init__(
        self,
        setup: Setup,
        lanes: int,
        backlog: Backlog,
        deal: Callable[[int, int], list[Part]],
        open_part: Opener,
    ) -> None:
        tallies = backlog.tallies
        self._setup, self._lanes, self._lane = setup, lanes, int(tallies["lane"][0])
        self._owed, self._read = tallies["owed"].tolist(), float(tallies["read"].sum())
        self._sources = [
            _Source(lap, width, open_part)
            for lap, width in zip(tallies["lap"].tolist(), setup.widths, strict=True)
        ]
        for part in starmap(Part, backlog.parts.tolist()):
            self._sources[part.source].queued.append(part)
        begin_lap = partial(_begin_lap, deal, self._lane)
        if setup.mix:
            self._draws = [
                _laps(setup, lanes, i, source, begin_lap) for i, source in enumerate(self._sources)
            ]
        elif self._sources[0].lap < 0:
            begin_lap(0, self._sources[0])

    @property
    def is_exhausted(self) -> bool:
        return self._read >= self._quota if self._setup.mix else self._sources[0].is_exhausted

    def take(self, count: int) -> Iterator[Record]:
        """Yield the next `count` samples, or fewer at the end. The caller must take all of them."""
        if not (mix := self._setup.mix):
            return islice(self._sources[0].records(), count)
        # Asking a schedule takes time for every source, so with many it is asked less often.
        most = max(1, len(self._sources) // 4 if callable(mix.weights) else count)
        runs = (self._mixed(mix, min(most, count - at)) for at in range(0, count, most))
        return chain.from_iterable(runs)

    def read_again(self, held: Array) -> list[Record]:
        """Return a record for each row of `held`. A sample that has several rows is read once."""
        names = held[["source", "shard", "position"]].tolist()
        wanted: dict[int, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
        for source, shard, position in sorted(set(names)):
            wanted[source][shard].append(position)
        found = {
            record[: POSITION + 1]: record
            for source, shards in wanted.items()
            for record in self._sources[source].read_again(self._lane, source, shards)
        }
        return [found[name] for name in names]

    def write(self, tallies: Array) -> list[Part]:
        """Write how far the reading has come into the lane's `tallies`, and return its parts."""
        tallies["lap"], tallies["owed"] = [source.lap for source in self._sources], self._owed
        tallies["read"], tallies["read"][0] = 0, self._read
        return [part for source in self._sources for part in source.rest()]

    @property
    def _quota(self) -> float:
        total = self._setup.mix.total_tokens if self._setup.mix else None
        return math.inf if total is None else total / self._lanes

    def _mixed(self, mix: Mix, count: int) -> Iterator[Record]:
        """Always read from the source that fell behind its share first."""
        if self.is_exhausted:
            return
        shares, by_tokens = mix.shares(self._read * self._lanes), mix.by == "tokens"
        # A source is due when the amount drawn from all, which is the clock, reaches its time.
        times = [(-self._owed[i] / share, i) for i, share in enumerate(shares) if share]
        heapq.heapify(times)
        clock, quota = 0.0, self._quota
        for _ in range(count):
            time, i = times[0]
            yield (record := next(self._draws[i]))
            if (kept := record[KEPT]) is not None:
                amount = kept if by_tokens else 1
                heapq.heapreplace(times, (time + amount / shares[i], i))
                clock += amount
                self._read += kept
                if self._read >= quota:
                    break
        for time, i in times:
            self._owed[i] = shares[i] * (clock - time)


@dataclass(slots=True)
class _OpenPart:
    part: Part
    records: Iterator[Record]
    last: Record | None = None

    def rest(self) -> Part:
        part, last = self.part, self.last
        if last is None:
            return part
        return Part(*part[:3], last[POSITION] + part.stride, *part[4:-1], tokens_of(last))


class _Source:
    """One lap through a lane's parts of a source. `width` are open, and give a sample in turn."""

    def __init__(self, lap: int, width: int, open_part: Opener) -> None:
        self.lap, self.queued = lap, deque[Part]()
        self._width, self._open_part, self._open = width, open_part, deque[_OpenPart]()

    @property
    def is_exhausted(self) -> bool:
        return not (self._open or self.queued)

    def rest(self) -> list[Part]:
        return [*map(_OpenPart.rest, self._open), *self.queued]

    def records(self) -> Iterator[Record]:
        ring = self._open
        while len(ring) < self._width and self.queued:
            ring.append(self._open_next())
        while ring:
            if record := next(ring[0].records, None):
                ring[0].last = record
                ring.rotate(-1)
                yield record
            elif self.queued:
                ring[0] = self._open_next()
            else:
                ring.popleft()

    def read_again(self, lane: int, source: int, wanted: dict[int, list[int]]) -> Iterator[Record]:
        """Yield the samples at each shard's `wanted` positions. Call it before `records`."""
        heads = []
        while len(self._open) < self._width and self.queued:  # so that an open shard is read once
            part = self.queued[0]
            precede = part.shard in wanted and wanted[part.shard][-1] < part.start
            again = wanted.pop(part.shard) if precede else []
            self._open.append(self._open_next(again))
            heads.append(islice(self._open[-1].records, len(again)))
        yield from _in_turn(heads)
        others = (
            self._open_part(Part(lane, source, shard, again[-1] + 1, high=0), again)
            for shard, again in wanted.items()
        )
        while some := list(islice(others, self._width)):
            yield from _in_turn(some)

    def _open_next(self, again: Sequence[int] = ()) -> _OpenPart:
        part = self.queued.popleft()
        return _OpenPart(part, self._open_part(part, again))


def _in_turn(streams: Iterable[Iterator[Record]]) -> Iterator[Record]:
    """Read `streams` side by side, which keeps their readers busy."""
    return filter(None, chain.from_iterable(zip_longest(*streams)))


def _begin_lap(
    deal: Callable[[int, int], list[Part]], lane: int, number: int, source: _Source
) -> None:
    source.lap += 1
    source.queued += [part for part in deal(number, source.lap) if part.lane == lane]


def _laps(
    setup: Setup,
    lanes: int,
    number: int,
    source: _Source,
    begin_lap: Callable[[int, _Source], None],
) -> Iterator[Record]:
    """Yield the samples of a mix's source without end."""
    by_samples = setup.mix is not None and setup.mix.by == "samples"
    last_useful = source.lap
    # A lane's share of a lap may be empty by chance, but not this many times in a row.
    while source.lap - last_useful <= 30 * (lanes - 1) + 1:
        for record in source.records():
            if record[KEPT] or (by_samples and record[KEPT] == 0):
                last_useful = source.lap
            yield record
        begin_lap(number, source)
    raise ValueError(
        f"source {setup.names[number]!r} of the Mix yields no tokens: it is empty, or all its "
        "samples are skipped"
    )
