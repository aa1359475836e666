"""The order in which a lane reads: shards in turn, and the sources of a mix by their shares."""

import heapq
import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, count, islice, starmap, zip_longest
from typing import Any, TypeAlias

from omniloader._checks import Array
from omniloader._state.stream_tables import Progress
from omniloader.streaming._dealing import Part
from omniloader.streaming._reading import Chunk
from omniloader.streaming._setup import Setup

Opener: TypeAlias = Callable[[Part, Sequence[int]], Iterator[Chunk]]
Dealing: TypeAlias = Callable[[int, int], list[Part]]  # all lanes' parts of a source and a cycle


class Mixer:
    """Draws one lane's samples. Their order depends only on its progress, so it can be resumed.

    Attributes:
        drawn: The tokens that the lane has drawn from a `Mix`, without those that it put back.
    """

    def __init__(self, setup: Setup, progress: Progress, deal: Dealing, open_part: Opener) -> None:
        totals, mix = progress.totals, setup.mix
        self.drawn, self._owed = float(totals["drawn"].sum()), totals["owed"].tolist()
        self._setup, self._deal, self._lane = setup, deal, int(totals["lane"][0])
        self._quota = ((mix and mix.total_tokens) or math.inf) / setup.lanes.total
        self._sources = [
            _Source(cycle, width, open_part)
            for cycle, width in zip(totals["cycle"].tolist(), setup.widths, strict=True)
        ]
        for part in starmap(Part, progress.parts.tolist()):
            self._sources[part.source].queued.append(part)
        if not mix and self._sources[0].cycle < 0:
            self._begin_cycle(0)

    @property
    def is_exhausted(self) -> bool:
        first = self._sources[0]
        return self.drawn >= self._quota if self._setup.mix else not (first.open or first.queued)

    def take(
        self,
        most: int,
        least: int,
        served: float,
        held: float,
        put_back: Mapping[int, Iterable[float]],
    ) -> Chunk:
        """Return the next samples. Unless they are to be shuffled, they are in the order drawn.

        Args:
            most: How many to draw, if the data lasts.
            least: After so many, stop where a schedule has moved on from where training is.
            served: Where training is: the tokens that a lane has served on average.
            held: The tokens in this lane's window.
            put_back: By source, the tokens of samples to draw again. The lane has those already.
        """
        turns: list[_OpenPart] = []
        if mix := self._setup.mix:
            draws = [self._draws(i, turns, put_back.get(i, ())) for i in range(len(self._sources))]
            # Asking a schedule takes time for every source, so with many it is asked less often.
            run = max(1, len(draws) // 4 if callable(mix.weights) else most)
            lanes, ahead = self._setup.lanes.total, served + held - self.drawn
            first = mix.shares(served * lanes)
            for at in range(0, most, run):
                shares = mix.shares((self.drawn + ahead) * lanes)
                if self.is_exhausted or (at >= least and differ(first, shares)):
                    break
                self._draw(draws, shares, min(run, most - at), mix.by == "tokens")
        else:
            deque(islice(self._sources[0].draws(turns), most), maxlen=0)
        chunk, rows = Chunk.empty(), {}
        for part, times in Counter(turns).items():
            rows[part] = count(len(chunk.samples))
            chunk.extend(part.take(times))
        return chunk if self._setup.shuffle else chunk.take([next(rows[part]) for part in turns])

    def read_again(self, names: Iterable[tuple[int, int, int]]) -> Chunk:
        """Return those of the named samples that still exist. Call it before `take`."""
        wanted: dict[int, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
        for source, shard, position in sorted(set(names)):
            wanted[source][shard].append(position)
        chunk = Chunk.empty()
        for source, shards in wanted.items():
            for some in self._sources[source].open_again(self._lane, source, shards):
                # Reading them side by side keeps their readers busy.
                deque(zip_longest(*(islice(part.tokens, size) for part, size in some)), maxlen=0)
                for part, size in some:
                    chunk.extend(part.unused.pop(size))
        return chunk

    def write(self, totals: Array) -> list[Part]:
        """Write how far the reading has come into the lane's `totals`, and return its parts."""
        totals["cycle"], totals["owed"] = [source.cycle for source in self._sources], self._owed
        totals["drawn"], totals["drawn"][0] = 0, self.drawn
        return [part for source in self._sources for part in source.rest()]

    def _draw(
        self, draws: Sequence[Iterator[Any]], shares: Sequence[float], size: int, by_tokens: bool
    ) -> None:
        """Draw `size` samples, each from the source that fell behind its share first."""
        # A source is due when the amount drawn from all, which is the clock, reaches its time.
        times = [(-self._owed[i] / share, i) for i, share in enumerate(shares) if share]
        heapq.heapify(times)
        clock = 0.0
        for _ in range(size):
            time, i = times[0]
            if (tokens := next(draws[i])) is not None:
                amount = tokens if by_tokens else 1
                heapq.heapreplace(times, (time + amount / shares[i], i))
                clock += amount
                self.drawn += tokens
                if self.drawn >= self._quota:
                    break
        for time, i in times:
            self._owed[i] = shares[i] * (clock - time)

    def _draws(
        self, number: int, turns: list["_OpenPart"], put_back: Iterable[float]
    ) -> Iterator[float | None]:
        """Yield the tokens of each sample of a mix's source, without end."""
        setup, source = self._setup, self._sources[number]
        for tokens in put_back:  # in turn with the rest of the cycle, which may have new shards
            yield tokens
            yield from islice(source.draws(turns), 1)
        by_samples = setup.mix is not None and setup.mix.by == "samples"
        # A lane's share of a cycle may be empty by chance, but not this many times in a row.
        while source.cycle - source.last_useful <= 30 * (setup.lanes.total - 1) + 1:
            for tokens in source.draws(turns):
                if tokens or (by_samples and tokens == 0):
                    source.last_useful = source.cycle
                yield tokens
            self._begin_cycle(number)
        raise ValueError(
            f"source {setup.names[number]!r} of the Mix yields no tokens: it is empty, or all its "
            "samples are None or skipped"
        )

    def _begin_cycle(self, number: int) -> None:
        source = self._sources[number]
        source.cycle += 1
        source.queued += [p for p in self._deal(number, source.cycle) if p.lane == self._lane]


class _OpenPart:
    """Each item of `tokens` stands for one more sample, which waits in `unused` to be taken."""

    def __init__(self, part: Part, chunks: Iterator[Chunk]) -> None:
        self.part, self.unused = part, Chunk.empty()
        self.tokens = chain.from_iterable(_collected(chunks, self.unused))

    def take(self, size: int) -> Chunk:
        chunk = self.unused.pop(size)
        self.part = self.part._replace(start=chunk.positions[-1] + self.part.stride)
        return chunk


class _Source:
    """One cycle through a lane's parts of a source. `width` are open, and give a sample in turn."""

    def __init__(self, cycle: int, width: int, open_part: Opener) -> None:
        self.cycle = self.last_useful = cycle
        self.open, self.queued = deque[_OpenPart](), deque[Part]()
        self._width, self._open_part = width, open_part

    def rest(self) -> list[Part]:
        return [*(each.part for each in self.open), *self.queued]

    def draws(self, turns: list[_OpenPart]) -> Iterator[Any]:
        """Yield each sample's tokens, and add the part that has the sample to `turns`."""
        ring = self.open
        while len(ring) < self._width and self.queued:
            ring.append(self._opened(self.queued.popleft()))
        while ring:
            for tokens in ring[0].tokens:
                turns.append(ring[0])
                ring.rotate(-1)
                yield tokens
                break
            else:
                ring.popleft()
                if self.queued:
                    ring.appendleft(self._opened(self.queued.popleft()))

    def open_again(
        self, lane: int, source: int, wanted: dict[int, list[int]]
    ) -> Iterator[list[tuple[_OpenPart, int]]]:
        """Yield some parts at a time, each with the number of `wanted` samples that begin it."""
        sizes = []
        while len(self.open) < self._width and self.queued:  # so that an open shard is read once
            part = self.queued.popleft()
            precede = part.shard in wanted and wanted[part.shard][-1] < part.start
            again = wanted.pop(part.shard) if precede else []
            self.open.append(self._opened(part, again))
            sizes.append(len(again))
        yield list(zip(self.open, sizes, strict=True))
        others = (  # one item more than they have makes them end, and close their shards
            (self._opened(Part(lane, source, shard, again[-1] + 1, high=0), again), len(again) + 1)
            for shard, again in wanted.items()
        )
        while some := list(islice(others, self._width)):
            yield some

    def _opened(self, part: Part, again: Sequence[int] = ()) -> _OpenPart:
        return _OpenPart(part, self._open_part(part, again))


def _collected(chunks: Iterator[Chunk], into: Chunk) -> Iterator[list[Any]]:
    for chunk in chunks:
        into.extend(chunk)
        yield chunk.tokens


def differ(these: Sequence[float], those: Sequence[float]) -> bool:
    """Return whether a share has moved by 2% either way from its mean, or doubled or halved."""
    return any(abs(a - b) > min(0.04, a, b) for a, b in zip(these, those, strict=True))
